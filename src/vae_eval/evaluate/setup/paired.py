"""Results whose scores can be compared cell by cell with those of another candidate."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from vae_eval.metrics.stats.jackknife import Jackknifed
from vae_eval.results import Result


class Paired(NamedTuple):
    """A score's jackknife over the cells that all candidates share, and groups of those that are not independent."""

    score: Jackknifed
    groups: np.ndarray | None = None


@dataclass(repr=False, eq=False)
class PairedResult(Result):
    """A result with the jackknife of its main scores, which is not stored."""

    paired: dict[str, Paired] = field(default_factory=dict)
