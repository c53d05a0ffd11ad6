"""What is compared: each candidate's runs, and the scores that are taken of them."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import anndata
import numpy as np
import pandas as pd

from vae_eval.data.io.tables import is_prediction_file
from vae_eval.data.names import unknown_key
from vae_eval.evaluate.perturbation.held_out import PAPER
from vae_eval.evaluate.perturbation.scores import MEANS
from vae_eval.evaluate.perturbation.skill import Draws
from vae_eval.evaluate.setup.arguments import choose_keys, resolve
from vae_eval.evaluate.setup.paired import Paired, PairedResult
from vae_eval.evaluate.setup.setup import Setup, Shared
from vae_eval.results import Result, store
from vae_eval.results.scores import VCC

# By the tool that makes them, in the order of the table.
SCORES = {
    "perturb_response": ("skill", *MEANS, *PAPER, *VCC),
    "probe": ("macro_f1", "accuracy"),
    "cluster": ("nmi", "ari"),
    "intrinsic": ("iwae", "robust_iwae", "elbo", "nll_test"),
    "molecules": ("decoder_advantage",),
    "structure": ("structure_kept", "linear_structure_kept"),
    "mixing": ("within_label_mixing", "kbet_rejection", "mean_kbet_rejection", "ilisi", "label_conservation"),
}
_MAX_CANDIDATES = 50
_MAX_RUNS = 200


@dataclass(eq=False)
class Run:
    """One model or embedding with its `setup`, one `predictor` of responses, or one `stored` result.

    The replicates of a candidate share its `name`. `result` holds the scores and the reasons for those that are
    undefined. `unranked` names the scores that were taken on other cells or labels than the rest, and so are only
    shown. Baselines and the ceiling join the candidates under their own `role`.
    """

    name: str
    setup: Setup | None = None
    stored: Result | None = None
    predictor: object = None
    result: Result = field(default_factory=lambda: Result("compare"))
    paired: dict[str, Paired] = field(default_factory=dict)
    unranked: set[str] = field(default_factory=set)
    draws: dict[str, Draws] = field(default_factory=dict)
    origin: dict[str, object] = field(default_factory=dict)
    scib: Result | None = None
    verdict: str = ""
    role: str = "candidate"

    def adopt(self, result: Result) -> None:
        """Take over the scores of a tool's result. Those of labels that it may have been told are not ranked."""
        for name, estimate in result.estimates.items():
            self.result.notes.pop(name, None)
            self.result.record(name, estimate, or_else=result.notes.get(name, ""))
        if isinstance(result, PairedResult):
            self.paired |= result.paired
        in_doubt = result.params.get("labels_in_doubt")
        if in_doubt:
            self.unranked |= {*SCORES["probe"], *SCORES["cluster"], "label_conservation"}
        for key in result.notes.keys() & {"labels_seen", "circular", "covariate"}:
            lead = " is not ranked by labels." if in_doubt else ":"
            self.result.notes[key] = f"{self.name!r}{lead} {result.notes[key]}"


Live = dict[Run, Setup]


def resolve_runs(base: Setup, entries: Mapping[str, object], **given: str | None) -> tuple[Setup, list[Run]]:
    """Check every run before any is scored, and give them all, and `base`, the same keys and cells."""
    if not isinstance(entries, Mapping):
        raise TypeError("Pass the candidates as a dict, such as {'scVI': model, 'Harmony': 'X_harmony'}.")
    if not 0 < len(entries) <= _MAX_CANDIDATES:
        raise ValueError(f"Pass from 1 to {_MAX_CANDIDATES} candidates, not {len(entries)}.")
    lists = {str(name): entry if isinstance(entry, list | tuple) else [entry] for name, entry in entries.items()}
    if len(lists) < len(entries):
        raise ValueError("The candidates' names must differ when written as text. Rename them.")
    if (n_runs := sum(map(len, lists.values()))) > _MAX_RUNS:
        raise ValueError(f"The candidates have {n_runs:,} runs in all, over the limit of {_MAX_RUNS}. Pass fewer.")
    runs, cells = [], np.ones(base.data.n_obs, bool)
    for name, replicates in lists.items():
        with concerning(name):
            if not replicates:
                raise ValueError("A list of runs is empty. Put models, obsm keys or predictions in it.")
            for entry in replicates:
                runs.append(_run(base, name, entry, embeds=base.screen is None or any(given.values())))
                if (setup := runs[-1].setup) is not None:
                    cells &= setup.embeddable
    live = live_runs(runs)
    if not live:
        return base, runs

    caches = [setup.cache for setup in live.values()]
    keys, notes = choose_keys(caches, given, None if base.screen is None else base.screen.perturbation_key)
    base = replace(base, label_key=keys["label_key"], batch_key=keys["batch_key"], notes=notes)
    # The one PCA is made from the model that reads the most features, and from X without any.
    widest = max(caches, key=lambda c: 0 if c.model is None else sum(len(m.features) for m in c.model.modalities))
    shared = Shared(cells, widest)
    for run, setup in live.items():
        live[run] = replace(base, cache=setup.cache, use_rep=setup.use_rep, shared=shared, sizes={})
        with concerning(run.name):
            _ = live[run].embedding
    shared = replace(shared, n_components=max(setup.embedding.n_dims for setup in live.values()))
    for run, setup in live.items():
        run.setup = replace(setup, shared=shared)
    return base, runs


def live_runs(runs: Iterable[Run]) -> Live:
    """Pick the runs that have an embedding to score."""
    return {run: run.setup for run in runs if run.setup is not None}


def by_name(runs: Iterable[Run]) -> dict[str, list[Run]]:
    """Gather each candidate's runs."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(run.name, []).append(run)
    return groups


def unused_name(name: str, runs: Iterable[Run]) -> str:
    """Name a row that the comparison adds, so that it differs from every candidate."""
    taken = by_name(runs)
    while name in taken:
        name += " (reference)"
    return name


def undefined_for(runs: Iterable[Run], tool: str, reason: str) -> None:
    """Record why these runs lack a tool's scores."""
    for run in runs:
        run.result.undefined(SCORES[tool], reason)


def _run(base: Setup, name: str, entry: object, *, embeds: bool) -> Run:
    """Sort out what an entry is. A model's latent is scored only with `embeds`."""
    is_key = isinstance(entry, str) and (entry in base.data.obsm or entry in store.entries(base.data))
    is_file = isinstance(entry, os.PathLike) or (
        isinstance(entry, str) and not is_key and is_prediction_file(Path(entry))
    )
    if is_file or isinstance(entry, anndata.AnnData) or (isinstance(entry, pd.DataFrame) and base.screen):
        if base.screen is None:
            raise TypeError("Predictions are compared in a screen: pass perturbation_key.")
        return Run(name, predictor=entry)
    if isinstance(entry, Result):
        return Run(name, stored=entry)
    if isinstance(entry, str) and entry != "X" and entry not in base.data.obsm:
        stored = store.entries(base.data)
        if entry not in stored:
            raise unknown_key(entry, "adata.obsm, nor a stored result", [*base.data.obsm, *stored])
        return Run(name, stored=store.unpack(stored[entry]))
    if entry is None or hasattr(entry, "shape") or isinstance(entry, list | tuple):
        raise TypeError(
            "A candidate must be a model, a result or a key, or one list of them. Put an embedding in adata.obsm."
        )
    if isinstance(entry, str):
        return Run(name, replace(base, use_rep=entry))
    setup = replace(base, cache=resolve(base.data, entry, layer=base.cache.layer).cache, sizes={}) if embeds else None
    return Run(name, setup, predictor=None if base.screen is None else entry)


@contextlib.contextmanager
def concerning(name: str) -> Iterator[None]:
    """Name the candidate in any error."""
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        error.add_note(f"This concerns the candidate {name!r}.")
        raise
