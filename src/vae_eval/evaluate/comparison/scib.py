"""The scIB scores of several candidates, as one table."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from vae_eval.evaluate.comparison.runs import Live, Run, by_name, live_runs, unused_name
from vae_eval.evaluate.integration.scib import scib, unintegrated_embedding
from vae_eval.evaluate.setup import provenance
from vae_eval.evaluate.setup.baseline import NO_BASELINE
from vae_eval.evaluate.setup.cache import Cache
from vae_eval.evaluate.setup.embedding import Embedding
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.metrics.stats.sampling import SampleSize
from vae_eval.results import Result
from vae_eval.results.scores import SCIB

_PCA = "PCA"


@dataclass(frozen=True, eq=False, kw_only=True)
class _PcaCache(Cache):
    """The cache of the row that no key of the data holds."""

    pca: Embedding

    def embedding(self, use_rep: str | None, rows: np.ndarray) -> Embedding:
        return self.pca if use_rep == _PCA else super().embedding(use_rep, rows)


def unintegrated_runs(runs: list[Run], unintegrated_rep: str | None) -> list[Run]:
    """Make a row of the cells before integration, unless they are a candidate already."""
    setups = list(live_runs(runs).values())
    if not setups:
        raise ValueError("The scIB scores need models or obsm keys, and in a screen also label_key or batch_key.")
    if setups[0].batch_key is None:
        raise ValueError("The scIB scores need batches. Pass batch_key: the obs column whose groups should mix.")
    first = replace(setups[0], cache=Cache(setups[0].data, None, setups[0].cache.layer), sizes={})
    if unintegrated_rep is not None:
        known = any(setup.use_rep == unintegrated_rep for setup in setups)
        row = Run(unused_name(unintegrated_rep, runs), replace(first, use_rep=unintegrated_rep), role="baseline")
        return [] if known else [row]
    if (pca := unintegrated_embedding(setups[0], None)[0]) is None:
        raise ValueError(f"{NO_BASELINE} Or pass unintegrated_rep.")
    cache = _PcaCache(first.data, None, first.cache.layer, pca=pca)
    return [Run(unused_name(_PCA, runs), replace(first, cache=cache, use_rep=_PCA), role="baseline")]


def score_scib(run: Run, setup: Setup, unintegrated_rep: str | None, sample_size: SampleSize = "auto") -> None:
    """Add the scIB scores to a run's. iLISI stays that of its mixing, if it has one."""
    part = run.scib = scib(setup, unintegrated_rep=unintegrated_rep, sample_size=sample_size)
    for name in (name for name in SCIB if name not in run.result.estimates):
        run.result.record(name, part.estimates[name], or_else=part.notes.get(name, ""))


def add_scib_table(live: Live, result: Result) -> None:
    """Tabulate each candidate's mean scores, the highest total first, and copy the runs' remarks."""
    scored = {name: [run.scib for run in runs if run.scib is not None] for name, runs in by_name(live).items()}
    means = [np.mean([part.scores[list(SCIB)] for part in parts], axis=0) for parts in scored.values()]
    table = pd.DataFrame(means, pd.Index(list(scored), name="name"), list(SCIB))
    result.tables["scib"] = table.sort_values("total", ascending=False, kind="stable")
    for name, parts in scored.items():
        for key, note in ((key, note) for part in parts for key, note in part.notes.items() if key not in SCIB):
            if all(other.notes.get(key) == note for others in scored.values() for other in others):
                result.notes[f"scib.{key}"] = note
            else:
                result.notes[f"{name}.scib.{key}"] = f"{name!r}: {note}"


def benchmark(base: Setup, runs: list[Run], unintegrated_rep: str | None, sample_size: SampleSize) -> Result:
    """Score several embeddings by scIB alone."""
    live = live_runs(runs)
    result = Result("scib", {"label_key": base.label_key, "batch_key": base.batch_key, "use_rep": list(by_name(live))})
    result.params |= {"unintegrated_rep": unintegrated_rep, "sample_size": sample_size}
    for run, setup in live.items():
        score_scib(run, setup, unintegrated_rep, sample_size)
        setup.embedding.forget_neighbors()
        base.sizes.update(setup.sizes)
        for score, estimate in run.result.estimates.items():
            result.record(f"{run.name}.{score}", estimate, or_else=run.result.notes.get(score, ""))
    add_scib_table(live, result)
    result.provenance["candidates"] = {run.name: provenance.describe(setup) for run, setup in live.items()}
    return result
