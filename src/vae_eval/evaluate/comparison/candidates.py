"""A candidate's runs taken together, and the difference between two candidates."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from vae_eval.evaluate.comparison.runs import Run
from vae_eval.evaluate.perturbation.skill import Draws
from vae_eval.evaluate.setup.paired import Paired
from vae_eval.metrics.stats import intervals
from vae_eval.metrics.stats.jackknife import Jackknifed
from vae_eval.results import Estimate, Result
from vae_eval.results.scores import COMPARED

LEVEL = 0.05

_WORST_FIRST = ("fail", "inconclusive", "tie", "pass", "")
_CELL_DEGREES = 15  # of freedom, in the intervals over regions or blocks of cells


@dataclass(eq=False)
class Candidate:
    """The mean of the `runs`. Its intervals in `result` include their scatter, and those in `over_cells` do not."""

    runs: list[Run]
    result: Result = field(default_factory=lambda: Result("compare"))
    over_cells: dict[str, Estimate] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.name, self.role = self.runs[0].name, self.runs[0].role
        self.unranked = set[str]().union(*(run.unranked for run in self.runs))
        self.verdict = min((run.verdict for run in self.runs), key=_WORST_FIRST.index)
        # A run that is entered twice says nothing of the variation between runs.
        self.distinct = list({run.result.scores.to_numpy().tobytes(): run for run in self.runs}.values())
        for run in self.runs:
            self.result.notes |= run.result.notes
        for score in dict.fromkeys(score for run in self.runs for score in run.result.estimates):
            estimates = np.array([run.result.estimates.get(score, Estimate(math.nan)) for run in self.distinct])
            value, low, high = self.over_cells[score] = Estimate(*estimates.mean(axis=0))
            if len(estimates) > 1:
                scatter = intervals.of_mean(estimates[:, 0]).high - value
                low, high = value - math.hypot(value - low, scatter), value + math.hypot(high - value, scatter)
                if record := COMPARED.get(score):
                    low, high = np.clip([low, high], min(record.low, value), max(record.high, value))
            reason = self.result.notes.get(score, "This score was not taken for every run of this candidate.")
            self.result.record(score, Estimate(value, low, high), or_else=reason)

    def value(self, score: str) -> float:
        """Return the mean of a score, which is NaN if any run lacks it."""
        return self.result.estimates.get(score, Estimate(math.nan)).value

    def is_ranked(self, score: str) -> bool:
        """Say whether the score can be set against another candidate's."""
        return score not in self.unranked and not math.isnan(self.value(score))

    def paired(self, score: str) -> Paired | Draws | None:
        """Return how the mean score follows the cells or the conditions, where every run was scored in this call."""
        if all(score in run.draws for run in self.distinct):
            _, *parts = zip(*(run.draws[score] for run in self.distinct), strict=True)
            bootstrap, jackknife, *numbers = (np.mean(part, axis=0) for part in parts)
            return Draws(self.over_cells[score], bootstrap, jackknife, *map(float, numbers))
        if not all(score in run.paired for run in self.distinct):
            return None
        scores = [run.paired[score].score for run in self.distinct]
        changes, other = np.mean([s.changes for s in scores], axis=0), sum(s.other for s in scores) / len(scores) ** 2
        return Paired(Jackknifed(self.value(score), changes, other), self.distinct[0].paired[score].groups)


class Difference(NamedTuple):
    """One candidate's score less another's.

    `over_cells` allows for the choice of cells. `run_error` is the standard error from the variation between runs,
    on `degrees` of freedom. Between single runs there are none. `unmeasured` is the share of the seeds' variance
    that belongs to a single run.
    """

    over_cells: Estimate
    paired: bool
    run_error: float = 0.0
    degrees: int = 0
    unmeasured: float = 1.0

    @property
    def estimate(self) -> Estimate:
        """The difference with its 95% interval."""
        return self.interval(LEVEL)

    def interval(self, level: float, allowance: float = 0.0) -> Estimate:
        """Return the interval that errs at this `level`. Single runs may differ by the `allowance`, at 95%.

        The two parts each keep their own degrees of freedom. Satterthwaite's pooled ones would be far too many
        whenever a few runs happen to agree.
        """
        value, low, high = self.over_cells
        widening = stdtrit(_CELL_DEGREES, level / 2) / stdtrit(_CELL_DEGREES, LEVEL / 2)
        measured = -self.run_error * stdtrit(self.degrees, level / 2) if self.degrees else 0.0
        runs = max(measured, allowance * widening * math.sqrt(self.unmeasured))
        below, above = (math.hypot(reach * widening, runs) for reach in (value - low, high - value))
        return Estimate(value, value - below, value + above)


def difference(first: Candidate, second: Candidate, score: str) -> Difference:
    """Subtract two candidates' scores. A single run is taken to vary at least as the other side's runs do."""
    over_cells, paired = _over_cells(first, second, score)
    sides = [
        np.array([run.result.estimates[score].value for run in candidate.distinct])
        for candidate in (first, second)
        if candidate.role == "candidate"  # a baseline has no seed
    ]
    if not (degrees := sum(len(values) - 1 for values in sides)):
        return Difference(over_cells, paired)
    pooled = sum(values.var() * len(values) for values in sides) / degrees
    alike = sum(pooled / len(values) for values in sides)
    # Pooling would flatter a candidate that has few runs and scatters more than its rival.
    apart = sum(values.var(ddof=1) / len(values) if len(values) > 1 else pooled for values in sides)
    # A rival whose runs agree, as Harmony's do, says nothing of a single run's seed.
    unmeasured = sum(len(values) == 1 for values in sides) / 2
    return Difference(over_cells, paired, math.sqrt(max(alike, apart)), degrees, unmeasured)


def _over_cells(first: Candidate, second: Candidate, score: str) -> tuple[Estimate, bool]:
    """Pair by cell or by condition where both were scored in this call. Otherwise take their errors as independent."""
    match first.paired(score), second.paired(score):
        case Draws() as draws, Draws() as other_draws:
            return draws.minus(other_draws), True
        case Paired() as one, Paired() as other:
            gap, sides = one.score - other.score, (one,) if one.groups is other.groups else (one, other)
            return max((gap.estimate(side.groups, highest=math.inf) for side in sides), key=lambda e: e.high), True
    a, b = first.over_cells[score], second.over_cells[score]
    value = a.value - b.value
    below, above = math.hypot(a.value - a.low, b.high - b.value), math.hypot(a.high - a.value, b.value - b.low)
    return Estimate(value, value - below, value + above), False
