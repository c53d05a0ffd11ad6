"""Run the tools' own evaluations on the candidates' embeddings, with the same cells, folds and PCA."""

from dataclasses import replace

import numpy as np
import pandas as pd

from vae_eval.evaluate.comparison.runs import Live, Run, undefined_for
from vae_eval.evaluate.integration.mixing import mixing, why_not_labels
from vae_eval.evaluate.labels.cells import LABELS_TRAINED_ON, labelled_cells
from vae_eval.evaluate.labels.cluster import cluster
from vae_eval.evaluate.labels.probe import probe
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.results import Result

MIXING_SETTINGS = {"k": 100, "alpha": 0.01}

# Cells that are clustered, or whose mixing among all cells is scored. More would resolve only what a seed changes.
_CELLS = 20_000


def compare_labels(live: Live, result: Result, group_key: str | None) -> None:
    """Run the probe and the clustering. Cells whose labels any model saw in training are scored for none."""
    first = next(iter(live.values()))
    cells = labelled_cells(first, Result("compare"))
    assert cells is not None and first.shared is not None
    fair = {run: setup for run, setup in live.items() if not setup.labels_seen[cells.usable].all()}
    for tool in ("probe", "cluster"):
        undefined_for(live.keys() - fair.keys(), tool, LABELS_TRAINED_ON)
    if not fair:
        return
    shared = replace(first.shared, labels_seen=np.any([setup.labels_seen for setup in fair.values()], axis=0))
    f1: dict[str, list[pd.Series]] = {}
    for run, setup in fair.items():
        setup = replace(setup, shared=shared, preset=replace(setup.preset, clustered_cells=_CELLS))
        probed = probe(setup, follow_split=True, group_key=group_key)
        for part in (cluster(setup), probed):
            run.adopt(part)
            result.notes |= {key: part.notes[key] for key in ("clustered", "left_out", "revealed") if key in part.notes}
        result.params |= {key: probed.params[key] for key in ("n_scored", "left_out")}
        if "per_class" in probed.tables:
            f1.setdefault(run.name, []).append(probed.per_class["f1"])
    if f1:
        means = {name: pd.concat(columns, axis=1).mean(axis=1) for name, columns in f1.items()}
        result.tables["per_class"] = pd.DataFrame(means).rename_axis(index="label", columns="name")


def why_populations(live: Live) -> str:
    """Say why mixing must be judged within shared populations and not within the labels, if it must for any run."""
    return next(filter(None, map(why_not_labels, live.values())), "")


def score_mixing(run: Run, setup: Setup, in_populations: str, *, exact: bool) -> None:
    """Score the mixing of batches: on every cell if the graph of all is needed anyway, and else on a sample."""
    k, alpha = int(MIXING_SETTINGS["k"]), MIXING_SETTINGS["alpha"]
    mixed = mixing(setup, k=k, alpha=alpha, sample_size="auto" if exact else _CELLS, in_populations=in_populations)
    run.adopt(mixed)
    run.result.notes |= mixed.notes
    if setup.labels_seen.any():
        run.unranked.add("label_conservation")
        run.result.notes["labels_seen"] = (
            f"{run.name!r} trained on some of these labels, so its label_conservation is not ranked."
        )
