"""What is compared, and the scores that it is compared by."""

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
    "intrinsic": ("iwae", "elbo", "nll_test"),
    "mixing": ("kbet_rejection", "ilisi", "mean_kbet_rejection", "within_label_mixing", "label_conservation"),
}
_MAX_CANDIDATES = 50


@dataclass(eq=False)
class Candidate:
    """A model or embedding with its `setup`, or else a `stored` result.

    `result` holds its scores and the reasons for those that are undefined. `unranked` names the scores that were
    taken on other cells or labels than the rest, and so are only shown. In a screen, `predictors` are its models or
    predictions, one for each run, and the baselines and the ceiling join the candidates under their own `role`.
    """

    name: str
    setup: Setup | None = None
    stored: Result | None = None
    result: Result = field(default_factory=lambda: Result("compare"))
    paired: dict[str, Paired] = field(default_factory=dict)
    unranked: set[str] = field(default_factory=set)
    predictors: list[object] = field(default_factory=list)
    draws: dict[str, Draws] = field(default_factory=dict)
    origins: list[dict[str, object]] = field(default_factory=list)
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


Live = dict[Candidate, Setup]


def resolve_candidates(
    base: Setup, entries: Mapping[str, object], **given: str | None
) -> tuple[Setup, list[Candidate]]:
    """Check every candidate before any is scored, and give them all, and `base`, the same keys and cells."""
    if not isinstance(entries, Mapping):
        raise TypeError("Pass the candidates as a dict, such as {'scVI': model, 'Harmony': 'X_harmony'}.")
    if not 0 < len(entries) <= _MAX_CANDIDATES:
        raise ValueError(f"Pass from 1 to {_MAX_CANDIDATES} candidates, not {len(entries)}.")
    if len({str(name) for name in entries}) < len(entries):
        raise ValueError("The candidates' names must differ when written as text. Rename them.")
    candidates, cells = [], np.ones(base.data.n_obs, bool)
    for name, entry in entries.items():
        with concerning(str(name)):
            candidates.append(_candidate(base, str(name), entry, embeds=base.screen is None or any(given.values())))
            if (setup := candidates[-1].setup) is not None:
                cells &= setup.embeddable
    live = {candidate: candidate.setup for candidate in candidates if candidate.setup is not None}
    if not live:
        return base, candidates

    caches = [setup.cache for setup in live.values()]
    keys, notes = choose_keys(caches, given, None if base.screen is None else base.screen.perturbation_key)
    base = replace(base, label_key=keys["label_key"], batch_key=keys["batch_key"], notes=notes)
    # The one PCA is made from the model that reads the most features, and from X without any.
    widest = max(caches, key=lambda c: 0 if c.model is None else sum(len(m.features) for m in c.model.modalities))
    for candidate, setup in live.items():
        candidate.setup = replace(
            base, cache=setup.cache, use_rep=setup.use_rep, shared=Shared(cells, widest), sizes={}
        )
        with concerning(candidate.name):
            _ = candidate.setup.embedding
    return base, candidates


def undefined_for(candidates: Iterable[Candidate], tool: str, reason: str) -> None:
    """Record why these candidates lack a tool's scores."""
    for candidate in candidates:
        candidate.result.undefined(SCORES[tool], reason)


def _candidate(base: Setup, name: str, entry: object, *, embeds: bool) -> Candidate:
    """Sort out what an entry is. A model's latent is scored only with `embeds`."""
    is_key = isinstance(entry, str) and (entry in base.data.obsm or entry in store.entries(base.data))
    is_file = isinstance(entry, os.PathLike) or (
        isinstance(entry, str) and not is_key and is_prediction_file(Path(entry))
    )
    if (
        is_file
        or isinstance(entry, list | tuple | anndata.AnnData)
        or (isinstance(entry, pd.DataFrame) and base.screen)
    ):
        if base.screen is None:
            raise TypeError("Predictions, and lists of runs, are compared in a screen: pass perturbation_key.")
        runs = list(entry) if isinstance(entry, list | tuple) else [entry]
        if not runs:
            raise ValueError("A list of runs is empty. Put models or predictions in it.")
        return Candidate(name, predictors=runs)
    if isinstance(entry, Result):
        return Candidate(name, stored=entry)
    if isinstance(entry, str) and entry != "X" and entry not in base.data.obsm:
        stored = store.entries(base.data)
        if entry not in stored:
            raise unknown_key(entry, "adata.obsm, nor a stored result", [*base.data.obsm, *stored])
        return Candidate(name, stored=store.unpack(stored[entry]))
    if entry is None or hasattr(entry, "shape"):
        raise TypeError("A candidate must be a model, a result or a key. Put an embedding in adata.obsm.")
    if isinstance(entry, str):
        return Candidate(name, replace(base, use_rep=entry))
    predictors = [] if base.screen is None else [entry]
    setup = replace(base, cache=resolve(base.data, entry, layer=base.cache.layer).cache, sizes={}) if embeds else None
    return Candidate(name, setup, predictors=predictors)


@contextlib.contextmanager
def concerning(name: str) -> Iterator[None]:
    """Name the candidate in any error."""
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        error.add_note(f"This concerns the candidate {name!r}.")
        raise
