"""Say which candidates differ, and which cannot be told apart."""

import itertools
import math
from collections.abc import Mapping

import pandas as pd

from vae_eval.data.names import listing
from vae_eval.evaluate.comparison.candidates import Candidate
from vae_eval.results import Estimate
from vae_eval.results.scores import BEST, Direction, Standing

_TIED = "cannot be told apart"


def pairs(candidates: list[Candidate], directions: Mapping[str, Direction]) -> pd.DataFrame:
    """Tabulate, for each score and each two candidates that are ranked by it, the first less the second."""
    rows = []
    for score, better in directions.items():
        for first, second in itertools.combinations(_ranked(candidates, score), 2):
            difference = _difference(first, second, score)
            winner = first if (difference.value > 0) == (better == "higher") else second
            finding = f"{winner.name} is better" if _clear(difference) else _TIED
            finding = Standing.UNTESTED.value if math.isnan(difference.low) else finding
            rows.append((score, first.name, second.name, *difference, _are_paired(first, second, score), finding))
    return pd.DataFrame(rows, columns=["score", "first", "second", "difference", "low", "high", "paired", "finding"])


def standings(candidates: list[Candidate], directions: Mapping[str, Direction]) -> pd.DataFrame:
    """Tabulate each candidate's scores with their intervals, their `gap` to the best, and what that gap means."""
    rows = []
    for score, better in directions.items():
        ranked = _ranked(candidates, score)
        best = (max if better == "higher" else min)(ranked, key=lambda c: c.result.estimates[score].value, default=None)
        gaps = {c: _difference(c, best, score) for c in ranked if best is not None and c is not best}
        for candidate in candidates:
            estimate, gap = candidate.result.estimates[score], gaps.get(candidate, Estimate(math.nan))
            if candidate in gaps:
                standing = (
                    Standing.WORSE if _clear(gap) else Standing.UNTESTED if math.isnan(gap.low) else Standing.TIED
                )
            elif candidate is best:
                gap = Estimate(0.0, 0.0, 0.0)
                standing = Standing.BEST if all(map(_clear, gaps.values())) else Standing.NARROWLY_BEST
                standing = standing if gaps else Standing.ALONE
            elif candidate.role == "ceiling" and not math.isnan(estimate.value):
                standing = Standing.CEILING
            else:
                standing = Standing.UNDEFINED if math.isnan(estimate.value) else Standing.NOT_COMPARABLE
            rows.append((score, candidate.name, *estimate, *gap, standing.value, better))
    columns = ["score", "name", "value", "low", "high", "gap", "gap_low", "gap_high", "standing", "better"]
    return pd.DataFrame(rows, columns=columns).set_index(["score", "name"])


def summary(score: str, table: pd.DataFrame) -> str:
    """Put one score's standings, indexed by name, into a sentence."""
    best, tied, behind = (
        table.index[table["standing"].isin(kinds)] for kinds in (BEST, [Standing.TIED], [Standing.WORSE])
    )
    if not len(best):
        return f"No two candidates can be compared by {score}."
    sentence = f"By {score}, {best[0]!r} is best" + (f", but {listing(tied)} {_TIED} from it." if len(tied) else ".")
    return sentence + (f" Clearly behind: {listing(behind)}." if len(behind) else "")


def _ranked(candidates: list[Candidate], score: str) -> list[Candidate]:
    return [c for c in candidates if score not in c.unranked and not math.isnan(c.result.estimates[score].value)]


def _are_paired(first: Candidate, second: Candidate, score: str) -> bool:
    return (score in first.paired and score in second.paired) or (score in first.draws and score in second.draws)


def _difference(first: Candidate, second: Candidate, score: str) -> Estimate:
    """Pair by cell or by condition where both were scored in this call. Otherwise take their errors as independent."""
    if score in first.draws and score in second.draws:
        return first.draws[score].minus(second.draws[score])
    if _are_paired(first, second, score):
        one, other = first.paired[score], second.paired[score]
        gap, sides = one.score - other.score, (one,) if one.groups is other.groups else (one, other)
        options = [gap.estimate(side.groups, highest=math.inf) for side in sides]
        return max(options, key=lambda option: option.high)
    a, b = first.result.estimates[score], second.result.estimates[score]
    value = a.value - b.value
    return Estimate(
        value,
        value - math.hypot(a.value - a.low, b.high - b.value),
        value + math.hypot(a.high - a.value, b.value - b.low),
    )


def _clear(difference: Estimate) -> bool:
    return difference.low > 0 or difference.high < 0
