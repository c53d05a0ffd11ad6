"""Run the tools' own evaluations on the candidates' embeddings, with the same cells, folds and PCA."""

from dataclasses import replace

import numpy as np
import pandas as pd

from vae_eval.evaluate.comparison.candidates import Live, undefined_for
from vae_eval.evaluate.integration.mixing import mixing
from vae_eval.evaluate.labels.cells import LABELS_TRAINED_ON, labelled_cells
from vae_eval.evaluate.labels.cluster import cluster
from vae_eval.evaluate.labels.probe import probe
from vae_eval.results import Result

MIXING_SETTINGS = {"k": 100, "alpha": 0.01}


def compare_labels(live: Live, result: Result, group_key: str | None) -> None:
    """Run the probe and the clustering. Cells whose labels any model saw in training are scored for none."""
    first = next(iter(live.values()))
    cells = labelled_cells(first, Result("compare"))
    assert cells is not None and first.shared is not None
    fair = {candidate: setup for candidate, setup in live.items() if not setup.labels_seen[cells.usable].all()}
    for tool in ("probe", "cluster"):
        undefined_for(live.keys() - fair.keys(), tool, LABELS_TRAINED_ON)
    if not fair:
        return
    shared = replace(
        first.shared,
        labels_seen=np.any([setup.labels_seen for setup in fair.values()], axis=0),
        n_components=max(setup.embedding.n_dims for setup in fair.values()),
    )
    f1 = {}
    for candidate, setup in fair.items():
        setup = replace(setup, shared=shared)
        probed = probe(setup, follow_split=True, group_key=group_key)
        for part in (cluster(setup), probed):
            candidate.adopt(part)
            result.notes |= {key: part.notes[key] for key in ("clustered", "left_out", "revealed") if key in part.notes}
        result.params |= {key: probed.params[key] for key in ("n_scored", "left_out")}
        if "per_class" in probed.tables:
            f1[candidate.name] = probed.per_class["f1"]
    if f1:
        result.tables["per_class"] = pd.DataFrame(f1).rename_axis(index="label", columns="name")


def compare_mixing(live: Live) -> None:
    """Score the mixing of batches."""
    for candidate, setup in live.items():
        mixed = mixing(setup, k=int(MIXING_SETTINGS["k"]), alpha=MIXING_SETTINGS["alpha"], sample_size="auto")
        candidate.adopt(mixed)
        candidate.result.notes |= mixed.notes
        if setup.labels_seen.any():
            candidate.unranked.add("label_conservation")
            candidate.result.notes["labels_seen"] = (
                f"{candidate.name!r} trained on some of these labels, so its label_conservation is not ranked."
            )
