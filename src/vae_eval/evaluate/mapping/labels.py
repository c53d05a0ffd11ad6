"""Score predicted labels, the transferred ones or a model's own, on cells whose labels the model never saw."""

import numpy as np
import pandas as pd

from vae_eval.data.labels import Labels, encode
from vae_eval.data.names import listing
from vae_eval.evaluate.mapping.cells import Cells
from vae_eval.evaluate.setup.holdout.labels import labels_seen_in_training
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.kernels.threads import spans
from vae_eval.metrics.labels.classification import confusion, macro_f1
from vae_eval.metrics.mapping.transfer import CONFIDENT, calibration_error, reliability
from vae_eval.metrics.stats.intervals import of_share
from vae_eval.results import Result

SCORES = ("accuracy", "macro_f1", "confident_accuracy", "calibration_error")

_FEWEST_CELLS = 20
_CLASSIFIED_AT_ONCE = 2**14


def record_transfer(
    setup: Setup, result: Result, cells: Cells, predicted: Labels, confidence: np.ndarray, *, known: np.ndarray
) -> None:
    """Score the transferred labels against the query's own. `known` are the names of the reference's."""
    truth = _unseen_labels(setup, cells.query)
    result.params["absent_labels"] = sorted(set(truth.names) - set(known))
    given = predicted.names[predicted.codes]
    _record(result, "", truth, given, confidence, known)
    if "calibration" in result.tables:
        sure = (truth.codes >= 0) & (confidence >= CONFIDENT)
        pairs = pd.DataFrame({"label": truth.names[truth.codes[sure]], "transferred": given[sure]}, dtype=str)
        wrong = pairs[pairs["label"] != pairs["transferred"]]
        result.tables["disagreements"] = wrong.value_counts().reset_index(name="n_cells")


def record_classifier(setup: Setup, result: Result, cells: Cells, latent: np.ndarray) -> None:
    """Score the model's own classifier on the query or, where that has no labels, on the reference."""
    model = setup.model
    if model is None or model.classes is None:
        return
    places = max(cells.sides(np.arange(len(latent)))[::-1], key=lambda side: _can_score(setup, cells.rows[side]))
    result.params["classified_cells"] = "reference" if places[0] == 0 else "query"
    chosen, confidence = np.empty(len(places), int), np.empty(len(places))
    for span in spans(len(places), _CLASSIFIED_AT_ONCE):
        with model.evaluating():
            chances = model.classify(latent[places[span]])
        chosen[span], confidence[span] = chances.argmax(axis=1), chances.max(axis=1)
    classes = encode(model.classes)
    known = np.append(classes.names, "")[classes.codes]
    _record(result, "classifier_", _unseen_labels(setup, cells.rows[places]), known[chosen], confidence, known)


def _can_score(setup: Setup, rows: np.ndarray) -> bool:
    return _unseen_labels(setup, rows).sizes.sum() >= _FEWEST_CELLS


def _unseen_labels(setup: Setup, rows: np.ndarray) -> Labels:
    labels, key = setup.labels, setup.label_key
    if labels is None or key is None:
        return Labels(np.full(len(rows), -1), np.empty(0, object))
    if setup.model is not None and setup.model.training.labelled and (labels.codes[rows] >= 0).any():
        seen = setup.cache.get(("labels seen", key), lambda: labels_seen_in_training(setup.cache, key, setup.holdout))
        labels = Labels(np.where(seen, -1, labels.codes), labels.names)
    return labels.take(rows)


def _record(
    result: Result, prefix: str, truth: Labels, predicted: np.ndarray, confidence: np.ndarray, known: np.ndarray
) -> None:
    """A cell of a type that the predictor does not know counts as wrong, so that a confident guess costs."""
    names, scored = [prefix + name for name in SCORES], truth.codes >= 0
    if scored.sum() < _FEWEST_CELLS:
        lack = f"Fewer than {_FEWEST_CELLS} cells have a label that the model did not see in training"
        return result.undefined(names, f"{lack}, so predicted labels cannot be checked.")
    codes = pd.Index(truth.names).get_indexer(predicted[scored])
    if not set(truth.names) & set(known):
        named = f"The labels to check ({listing(truth.names, 3)}) are not among those learned ({listing(known, 3)})."
        return result.undefined(names, named)
    right, confidence, n_labels = codes == truth.codes[scored], confidence[scored], len(truth.names)
    result.record(f"{prefix}accuracy", of_share(right.mean(), len(right)))
    result.record(f"{prefix}macro_f1", macro_f1(confusion(truth.codes[scored], codes % (n_labels + 1), n_labels + 1)))
    result.record(f"{prefix}calibration_error", calibration_error(confidence, right))
    if len(sure := right[confidence >= CONFIDENT]):
        result.record(f"{prefix}confident_accuracy", of_share(sure.mean(), len(sure)))
    else:
        result.undefined([f"{prefix}confident_accuracy"], f"No checked label has a confidence of {CONFIDENT}.")
    result.tables[f"{prefix}calibration"] = reliability(confidence, right)
