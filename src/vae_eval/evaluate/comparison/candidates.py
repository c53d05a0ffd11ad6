"""What is compared, and the scores that it is compared by."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vae_eval.data.names import unknown_key
from vae_eval.evaluate.context import Context
from vae_eval.evaluate.holdout import holdout
from vae_eval.metrics.jackknife import Jackknifed
from vae_eval.results import Result, store
from vae_eval.results.objects import Direction

# By the tool that makes them, in the order of the table.
SCORES: dict[str, dict[str, Direction]] = {
    "probe": {"macro_f1": "higher", "accuracy": "higher"},
    "cluster": {"nmi": "higher", "ari": "higher"},
    "intrinsic": {"iwae": "higher", "elbo": "higher", "nll_test": "lower"},
    "mixing": {
        "kbet_rejection": "lower",
        "ilisi": "higher",
        "mean_kbet_rejection": "lower",
        "within_label_mixing": "higher",
        "label_conservation": "higher",
    },
}

_MAX_CANDIDATES = 50


class Paired(NamedTuple):
    """A score on the cells that all candidates share, and groups of those cells that are not independent."""

    score: Jackknifed
    groups: np.ndarray | None = None


@dataclass(eq=False)
class Candidate:
    """A model or embedding with its `context`, or else a `stored` result.

    `found` holds its scores and the reasons for those that are undefined. `unlike` names the scores that were
    taken on other cells or labels than the rest, and so are shown but not ranked.
    """

    name: str
    context: Context | None = None
    stored: Result | None = None
    found: Result = field(default_factory=lambda: Result("compare"))
    paired: dict[str, Paired] = field(default_factory=dict)
    unlike: set[str] = field(default_factory=set)


Live = dict[Candidate, Context]


def resolve(base: Context, entries: Mapping[str, Any], split_key: str | None) -> list[Candidate]:
    """Check every candidate before any is scored."""
    if not isinstance(entries, Mapping):
        raise TypeError("Pass the candidates as a dict, such as {'scVI': model, 'Harmony': 'X_harmony'}.")
    if not 0 < len(entries) <= _MAX_CANDIDATES:
        raise ValueError(f"Pass from 1 to {_MAX_CANDIDATES} candidates, not {len(entries)}.")
    if len({str(name) for name in entries}) < len(entries):
        raise ValueError("The candidates' names must differ when written as text. Rename them.")
    candidates = []
    for name, entry in entries.items():
        with _concerning(str(name)):
            candidates.append(_candidate(base, str(name), entry))
            if (context := candidates[-1].context) is not None:  # a model may be unable to read held-out conditions
                context.ood = holdout(context, split_key).ood
                base.cells = base.cells[np.isin(base.cells, context.cells)]
    for candidate in candidates:
        if candidate.context is not None:
            candidate.context.cells = base.cells
            with _concerning(candidate.name):
                _ = candidate.context.embedding
    return candidates


def undefined_for(candidates: Iterable[Candidate], tool: str, reason: str) -> None:
    """Record why these candidates lack a tool's scores."""
    for candidate in candidates:
        candidate.found.undefined(SCORES[tool], reason)


def _candidate(base: Context, name: str, entry: Any) -> Candidate:
    if isinstance(entry, Result):
        return Candidate(name, stored=entry)
    if isinstance(entry, str) and entry != "X" and entry not in base.data.obsm:
        stored = store.entries(base.data)
        if entry not in stored:
            raise unknown_key(entry, "adata.obsm, nor a stored result", [*base.data.obsm, *stored])
        return Candidate(name, stored=store.unpack(stored[entry]))
    if entry is None or hasattr(entry, "shape"):
        raise TypeError("A candidate must be a model, a result or a key. Put an embedding in adata.obsm.")
    model, use_rep = (None, entry) if isinstance(entry, str) else (entry, None)
    return Candidate(name, Context(base.data, model, use_rep=use_rep, rng=base.seed, preset=base.preset))


@contextlib.contextmanager
def _concerning(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        error.add_note(f"This concerns the candidate {name!r}.")
        raise
