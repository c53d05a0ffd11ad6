"""Score the candidates' embeddings on the same cells and folds, beside one PCA."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd

from vae_eval.evaluate import cluster, mixing, probe
from vae_eval.evaluate.baseline import baselines
from vae_eval.evaluate.batched import batched
from vae_eval.evaluate.beside_pca import OWN, record_beside_pca
from vae_eval.evaluate.comparison.candidates import SCORES, Live, Paired, undefined_for
from vae_eval.evaluate.context import Context
from vae_eval.evaluate.embedding import Embedding
from vae_eval.evaluate.folds import make_folds
from vae_eval.evaluate.targets import LABELS_TRAINED_ON, Targets, read_targets, revealed_cells
from vae_eval.metrics import classification
from vae_eval.metrics.jackknife import Jackknifed, classification_scores
from vae_eval.metrics.mixing_suite import Mixing
from vae_eval.results import Result

MIXING_SETTINGS = {"k": 100, "alpha": 0.01}

Scores = Mapping[str, Jackknifed]


def compare_labels(live: Live, result: Result, label_key: str, split_key: str | None, group_key: str | None) -> None:
    """Run the probe and the clustering. Cells on whose labels any model trained are scored for none."""
    context = _with_most_features(list(live.values()))
    targets = read_targets(context, label_key, split_key, result)
    assert targets is not None
    revealed = {candidate: revealed_cells(own, label_key) for candidate, own in live.items()}
    spoilt = [candidate for candidate, cells in revealed.items() if cells[targets.usable].all()]
    for tool in ("probe", "cluster"):
        undefined_for(spoilt, tool, LABELS_TRAINED_ON)
    live = {candidate: own for candidate, own in live.items() if candidate not in spoilt}
    if not live:
        return
    targets.revealed = np.any([revealed[candidate] for candidate in live], axis=0)

    cells = cluster.clustered_cells(context, targets, result)
    if obstacle := cluster.why_unclusterable(targets, cells):
        undefined_for(live, "cluster", obstacle)
    else:

        def clustered(embeddings: list[Embedding]) -> list[Scores]:
            return [cluster.cluster_one(context, e, targets, cells, "leiden").scores for e in embeddings]

        _beside_pca(live, context, targets, "cluster", clustered)

    folds = make_folds(context, targets, split_key, group_key)
    targets.report(result, int(folds.scored.sum()))
    if obstacle := probe.why_unscorable(targets, folds):
        return undefined_for(live, "probe", obstacle)
    names, truth, f1 = targets.labels.names, targets.labels.codes[folds.scored], {}

    def probed(embeddings: list[Embedding]) -> list[Scores]:
        predicted = probe.predict([embedding.values for embedding in embeddings], targets, folds)
        for embedding, found in zip(embeddings, predicted, strict=True):
            f1[embedding] = classification.f1_scores(classification.confusion(truth, found, len(names)))
        return [classification_scores(truth, found, len(names)) for found in predicted]

    _beside_pca(live, context, targets, "probe", probed, folds.groups)
    table = pd.DataFrame({c.name: f1[own.embedding] for c, own in live.items()}, pd.Index(names, name="label"))
    result.tables["per_class"] = table.rename_axis(columns="name").dropna()


def compare_mixing(live: Live, batch_key: str, label_key: str | None) -> None:
    """Score the mixing of batches as `tl.mixing` does, without its references."""
    names = [name for name in SCORES["mixing"] if label_key is not None or name in ("kbet_rejection", "ilisi")]
    for candidate, context in live.items():
        remarks = Result("mixing")
        chosen = batched(context, batch_key, label_key, remarks, need_labels=False)
        cells = chosen.cells(context.embedding)
        k, alpha, scored = int(MIXING_SETTINGS["k"]), MIXING_SETTINGS["alpha"], chosen.sample("auto")
        measures = Mixing(cells, k, alpha, np.empty((0, len(cells))), remarks.notes, scored)
        if not scored.whole:
            remarks.notes["sampled"] = f"Mixing was scored on a weighted sample of {len(scored):,} cells, against all."
        regions = mixing.compact_regions(cells)
        for name in names:
            found = mixing.attempt(measures, name)
            if isinstance(found, str):
                candidate.found.undefined([name], found)
                continue
            assert regions is not None
            lowest = -1 if name == "label_conservation" else 0
            candidate.found.record(name, found.overall.estimate(regions[scored.rows], lowest))
            # Duplicates are dropped by each candidate's own coordinates, so pair over all cells.
            changes, groups = np.zeros(len(chosen.keep)), np.zeros(len(chosen.keep), np.intp)
            changes[np.flatnonzero(chosen.keep)[scored.rows]], groups[chosen.keep] = found.overall.changes, regions
            candidate.paired[name] = Paired(Jackknifed(found.overall.value, changes, found.overall.other), groups)
        if label_key is not None and revealed_cells(context, label_key).any():
            candidate.unlike.add("label_conservation")
            remarks.notes["labels_seen"] = (
                f"{candidate.name!r} trained on some of these labels, so its label_conservation is not ranked."
            )
        candidate.found.notes |= remarks.notes


def _with_most_features(contexts: list[Context]) -> Context:
    """Choose whose values the one PCA is made from: the model that reads the most, and `X` without any."""

    def n_features(context: Context) -> int:
        return 0 if context.model is None else sum(len(m.features) for m in context.model.modalities)

    return max(contexts, key=n_features)


def _beside_pca(
    live: Live,
    context: Context,
    targets: Targets,
    tool: str,
    score: Callable[[list[Embedding]], Sequence[Scores]],
    groups: np.ndarray | None = None,
) -> None:
    """Score each candidate, and once each the PCAs that have as many dimensions as any of them."""
    widths = sorted({own.embedding.values.shape[1] for own in live.values()}, reverse=True)
    pcas = {width: baselines(context, width, fit_on=~targets.ood) for width in widths}
    embeddings = [own.embedding for own in live.values()] + [pca for found in pcas.values() for pca in found.values()]
    scores = dict(zip(embeddings, score(embeddings), strict=True))
    for candidate, own in live.items():
        rivals = {OWN: own.embedding, **pcas[own.embedding.values.shape[1]]}
        record_beside_pca(candidate.found, list(SCORES[tool]), {key: scores[e] for key, e in rivals.items()}, groups)
        candidate.paired |= {name: Paired(found, groups) for name, found in scores[own.embedding].items()}
