"""Read the labels from an embedding with a logistic regression, and from PCA on the same cells and folds."""

import numpy as np

from vae_eval.evaluate.labels.against_pca import TESTED, record_against_pca, undefined_against_pca
from vae_eval.evaluate.labels.cells import LABELS_TRAINED_ON, LabelledCells, labelled_cells, why_no_labels
from vae_eval.evaluate.labels.folds import Folds, make_folds
from vae_eval.evaluate.setup.baseline import NO_BASELINE, USUAL_COMPONENTS, baselines
from vae_eval.evaluate.setup.embedding import Embedding
from vae_eval.evaluate.setup.paired import PairedResult
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.training_cells import trained_on
from vae_eval.kernels import threads
from vae_eval.metrics.labels import classification
from vae_eval.metrics.labels.logistic import Logistic, fit_logistic
from vae_eval.metrics.labels.predictability import predictability
from vae_eval.metrics.stats.jackknife import Jackknifed, classification_scores
from vae_eval.metrics.stats.sampling import Sample
from vae_eval.results import Result
from vae_eval.results.scores import PROBE

_FEWEST_HELD_OUT = 20
_SUSPECT = 0.25  # of PCA's errors


def probe(setup: Setup, *, follow_split: bool = False, group_key: str | None = None) -> PairedResult:
    """Score the probe: cross-validated or, to `follow_split`, on the `test` cells of any `split_key`.

    Without labels or cells to score, every score is NaN with the reason.
    """
    split_key = setup.split_key if follow_split else None
    result = PairedResult("probe", {"use_rep": setup.use_rep, "split_key": split_key, "group_key": group_key})
    if group_key is not None:
        setup.cache.labels(group_key)  # refused now, if at all, and not after the model's pass
    cells = labelled_cells(setup, result)
    if cells is None:
        return undefined_against_pca(result, PROBE, why_no_labels(setup))
    folds = make_folds(setup, cells, split_key, group_key)
    cells.report(result, int(folds.scored.sum()))
    result.params |= {"n_dimensions": setup.embedding.n_dims, "n_folds": len(folds.numbers), "n_leaked": folds.leaked}
    if skip_reason := _why_unscorable(setup, cells, folds):
        return undefined_against_pca(result, PROBE, skip_reason)

    pcas, given = baselines(setup), cells.encoder_inputs
    usual = baselines(setup, USUAL_COMPONENTS)
    embeddings = {TESTED: setup.embedding, **pcas, **{f"usual {key}": pca for key, pca in usual.items()}}
    if given.keys:  # the baseline is told whatever the encoder is
        told = {
            pca: Embedding(pca.name, np.hstack([pca.values, given.columns]))
            for pca in {*pcas.values(), *usual.values()}
        }
        embeddings = {key: told.get(embedding, embedding) for key, embedding in embeddings.items()}
    by_embedding = setup.shared_cache.get_each(
        ("probe", folds.fingerprint),
        [*embeddings.values()],
        lambda each: _predict(each, setup.cell_sample, cells, folds),
    )
    predicted = dict(zip(embeddings, by_embedding, strict=True))

    names, truth = cells.labels.names, cells.labels.codes[folds.scored]
    weights = None if setup.cell_sample.is_complete else setup.cell_sample.weights[folds.scored]
    scores = {key: classification_scores(truth, codes, len(names), weights) for key, codes in predicted.items()}
    stronger = record_against_pca(result, PROBE, scores, folds.groups)
    _record_usual_pca(setup, result, scores, [f"usual {key}" for key in usual], folds)
    if stronger and setup.may_read_labels:
        # Memorisation that is too slight to be detected must not tip the balance either.
        held_out = setup.holdout.test[setup.cells][folds.scored]
        tested, pca = (
            classification.macro_f1(classification.confusion(truth[held_out], predicted[key][held_out], len(names)))
            if held_out.any()
            else np.nan
            for key in (TESTED, stronger)
        )
        result.record("held_out_macro_f1_gain", tested - pca, or_else="No cells are known to be held out.")

    counts = {key: classification.confusion(truth, codes, len(names), weights) for key, codes in predicted.items()}
    sizes = counts[TESTED].sum(axis=1)
    result.record("chance_macro_f1", 1 / np.count_nonzero(sizes))
    result.record("chance_accuracy", sizes.max() / sizes.sum())
    per_class = classification.per_class(counts[TESTED], names)
    per_class["pca_f1"] = classification.f1_scores(counts[stronger]) if stronger else np.nan
    per_class["n_cells"] = cells.sizes(folds.scored)
    used = cells.sizes(cells.usable) > 0
    confusion = classification.confusion_table(np.rint(counts[TESTED]).astype(int), names)
    result.tables |= {"per_class": per_class[sizes > 0], "confusion": confusion.loc[used, used]}

    if weights is not None:
        result.notes["sampled"] = (
            f"The probe scored {len(truth):,} cells, with more than their share from any rare type or small batch. "
            "Its scores and confusion matrix are weighted to stand for all the cells."
        )
    if stronger:
        n_components = result.params["n_components"] = pcas[stronger].n_dims
        if n_components < setup.embedding.n_dims:
            result.notes["components"] = f"The PCA has only {n_components} dimensions, the most that the data allow."
    if split_key is not None and (record := trained_on(setup.cache)) is not None:
        if seen := int(record[0][setup.cells][folds.scored].sum()):
            result.notes["seen"] = (
                f"{seen:,} 'test' cells are new to the probe only: the model trained on their counts."
            )
    if setup.labels is not None and setup.model is not None and (batch_key := setup.model.batch_key) is not None:
        result.params["model_batch_key"] = batch_key
        result.record("batch_predicts_labels", predictability(setup.labels.codes, setup.cache.labels(batch_key).codes))
    return result


def _record_usual_pca(
    setup: Setup, result: Result, scores: dict[str, dict[str, Jackknifed]], pcas: list[str], folds: Folds
) -> None:
    """Compare the embedding with the components that users would take, whatever its own size."""
    if not pcas:
        return result.undefined(["pca30_macro_f1", "pca30_macro_f1_gain"], NO_BASELINE)
    result.params["wider_than_usual"] = setup.embedding.n_dims > USUAL_COMPONENTS
    best = max((scores[key] for key in pcas), key=lambda score: score["macro_f1"].value)
    result.record("pca30_macro_f1", best["macro_f1"].estimate(folds.groups, 0))
    for name, score in PROBE.items():
        result.record(
            f"pca30_{name}_gain", (scores[TESTED][name] - best[name]).estimate(folds.groups, score.gain().low)
        )
    # Where nothing shows which labels an embedding has seen, being far better than the expression allows is a sign.
    unchecked = setup.may_read_labels and (
        setup.holdout.evidence == "unknown" or setup.holdout.test.sum() < _FEWEST_HELD_OUT
    )
    suspect = result.estimates["pca30_accuracy_gain"].low > _SUSPECT * (1 - best["accuracy"].value)
    result.params["labels_in_doubt"] |= bool(unchecked and suspect)
    if (unchecked or setup.model is None) and suspect and not result.notes.keys() & {"labels_seen", "circular"}:
        result.notes["labels_seen"] = (
            f"{setup.use_rep or 'The latent'} makes far fewer errors than 30 principal components, so it may have been "
            "trained on these labels. If it was, pass as split_key a column whose 'test' cells had their labels hidden."
        )


def _why_unscorable(setup: Setup, cells: LabelledCells, folds: Folds) -> str:
    if np.count_nonzero(cells.sizes(folds.scored)) > 1:
        return ""
    if np.count_nonzero(cells.sizes(folds.scored | cells.label_seen)) > 1 and cells.label_seen.any():
        return LABELS_TRAINED_ON
    return (
        f"Fewer than two classes of obs[{setup.label_key!r}] have cells both to train the probe and to test it. "
        "Pass more cells, or a split or groups that share their classes."
    )


def _predict(embedding: Embedding, sample: Sample, cells: LabelledCells, folds: Folds) -> np.ndarray:
    """Predict the class of each scored cell. Later folds start from the first fold's fit."""
    codes = cells.labels.codes
    predicted = np.full(len(codes), -1)
    uniform, weights = sample.uniform_within(codes)
    class_weights = np.ones(len(cells.labels.names))
    class_weights[codes[folds.train]] = weights[folds.train]

    def fit(number: int, start: Logistic | None = None) -> Logistic:
        train = folds.train & uniform & (folds.fold != number)
        test = folds.scored & (folds.fold == number)
        model = fit_logistic(embedding.values[train], codes[train], start)
        predicted[test] = model.predict(embedding.values[test], class_weights)
        return model

    first, *others = folds.numbers
    start = fit(first)
    threads.run(lambda number: fit(number, start), others, "Cross-validating the probe")
    return predicted[folds.scored]
