"""Say which candidates differ, score by score."""

import itertools
import math
from collections.abc import Sequence

import pandas as pd

from vae_eval.evaluate.comparison.candidates import LEVEL, Candidate, Difference, difference
from vae_eval.results import Estimate
from vae_eval.results.scores import COMPARED, Standing

# What candidates are chosen by. The first score of each is its main one. Reconstruction alone (`nll_test`) is in
# none, since it rewards a weak KL term, nor is the linear readout, which rewards more dimensions.
ASPECTS = {
    "predicted responses": ("skill",),
    "cell types": ("macro_f1", "label_conservation", "nmi", "accuracy", "ari"),
    "structure within batches": ("structure_kept",),
    "batch mixing": ("within_label_mixing", "kbet_rejection", "mean_kbet_rejection", "ilisi"),
    "likelihood": ("iwae", "robust_iwae"),
    "denoising": ("decoder_advantage",),
}
MAIN = (*(scores[0] for scores in ASPECTS.values()), "robust_iwae")

_MAIN_SHARE = 0.8  # of the error rate, which the other scores divide the rest of
# How far two seeds of one setting may lie apart, beyond what the choice of cells explains. For scores in other
# units it is a share of their size. benchmarks/replicates.py measures the differences between seeds.
_SEED_ALLOWANCES = {
    "macro_f1": 0.03,
    "accuracy": 0.02,
    "nmi": 0.03,
    "ari": 0.06,
    "label_conservation": 0.04,
    "structure_kept": 0.03,
    "linear_structure_kept": 0.07,
    "within_label_mixing": 0.08,
    "kbet_rejection": 0.1,
    "decoder_advantage": 0.2,
}
_SEED_ALLOWANCE = 0.05
_SEED_SHARES = {
    "iwae": 0.015,
    "robust_iwae": 0.015,
    "elbo": 0.02,
    "nll_test": 0.02,
    "weighted_mse": 0.05,
    "energy_distance": 0.05,
}
_TIED = "cannot be told apart"
_CHANCE = "may be the seed's, or chance"


def allowance(score: str, *candidates: Candidate) -> float:
    """Return the difference in a score that another seed could make."""
    if score in _SEED_SHARES:
        return _SEED_SHARES[score] * max(abs(candidate.value(score)) for candidate in candidates)
    return _SEED_ALLOWANCES.get(score, _SEED_ALLOWANCE)


def oriented(score: str, value: float) -> float:
    """Turn a value or a difference so that higher is better."""
    return value if COMPARED[score].better == "higher" else -value


class Ranking:
    """Every difference between two candidates, and which of them are clear.

    Each score has a share of one 5% error rate. Two candidates differ only if some scores all part them at the sum of
    their shares (Simes 1986). Only then does each score's own 95% interval count, so that many scores give no more
    false differences than one.
    """

    def __init__(self, candidates: list[Candidate], scores: Sequence[str]) -> None:
        self.candidates, self.scores = candidates, scores
        self._differences: dict[tuple[Candidate, Candidate, str], Difference] = {}
        self._leads: set[tuple[Candidate, Candidate, str]] = set()
        for first, second in itertools.combinations(candidates, 2):
            shared = [score for score in scores if first.is_ranked(score) and second.is_ranked(score)]
            self._compare(first, second, shared)

    def leads(self, first: Candidate, second: Candidate, score: str) -> bool:
        """Say whether the first is clearly better than the second in this score."""
        return (first, second, score) in self._leads

    def ranked(self, score: str) -> list[Candidate]:
        """List the candidates that are ranked by a score."""
        return [candidate for candidate in self.candidates if candidate.is_ranked(score)]

    def top(self, score: str) -> Candidate | None:
        """Return the candidate with the best value."""
        return max(self.ranked(score), key=lambda candidate: oriented(score, candidate.value(score)), default=None)

    def gap(self, first: Candidate, second: Candidate, score: str) -> Estimate:
        """Return the first's score less the second's, with its 95% interval."""
        if (first, second, score) in self._differences:
            return self._differences[first, second, score].estimate
        value, low, high = self._differences[second, first, score].estimate
        return Estimate(-value, -high, -low)

    def pairs(self) -> pd.DataFrame:
        """Tabulate, for each score and each two candidates that are ranked by it, the first less the second."""
        rows = []
        for score in self.scores:
            for first, second in itertools.combinations(self.ranked(score), 2):
                found = self._differences[first, second, score]
                gap = found.estimate
                finding = Standing.UNTESTED.value if math.isnan(gap.low) else _CHANCE if _clear(gap) else _TIED
                for one, other in ((first, second), (second, first)):
                    finding = f"{one.name} is better" if self.leads(one, other, score) else finding
                rows.append((score, first.name, second.name, *gap, found.paired, finding))
        return pd.DataFrame(
            rows, columns=["score", "first", "second", "difference", "low", "high", "paired", "finding"]
        )

    def per_score(self) -> pd.DataFrame:
        """Tabulate each candidate's scores with their intervals, their `gap` to the best, and what that gap means."""
        rows = []
        for score in self.scores:
            for candidate in self.candidates:
                gap, standing = self._standing(candidate, score)
                estimate = candidate.result.estimates[score]
                rows.append((score, candidate.name, *estimate, *gap, standing.value, COMPARED[score].better))
        columns = ["score", "name", "value", "low", "high", "gap", "gap_low", "gap_high", "standing", "better"]
        return pd.DataFrame(rows, columns=columns).set_index(["score", "name"])

    def _compare(self, first: Candidate, second: Candidate, scores: list[str]) -> None:
        found = {score: difference(first, second, score) for score in scores}
        self._differences |= {(first, second, score): each for score, each in found.items()}
        n_main = sum(score in MAIN for score in scores)
        seeded = "candidate" in (first.role, second.role)

        def is_clear(score: str, level: float) -> bool:
            return _clear(found[score].interval(level, seeded * allowance(score, first, second)))

        def share(score: str) -> float:
            if n_main in (0, len(scores)):
                return 1 / len(scores)
            return _MAIN_SHARE / n_main if score in MAIN else (1 - _MAIN_SHARE) / (len(scores) - n_main)

        clear = [score for score in scores if is_clear(score, LEVEL)]
        surviving = clear
        while surviving != (kept := [s for s in surviving if is_clear(s, LEVEL * sum(map(share, surviving)))]):
            surviving = kept
        for score in clear if surviving else ():
            ahead = oriented(score, found[score].over_cells.value) > 0
            self._leads.add((first, second, score) if ahead else (second, first, score))

    def _standing(self, candidate: Candidate, score: str) -> tuple[Estimate, Standing]:
        best = self.top(score)
        if best is None or not candidate.is_ranked(score):
            shown = Standing.CEILING if candidate.role == "ceiling" else Standing.NOT_COMPARABLE
            return Estimate(math.nan), Standing.UNDEFINED if math.isnan(candidate.value(score)) else shown
        if candidate is best:
            leads = [self.leads(best, other, score) for other in self.ranked(score) if other is not best]
            standing = Standing.BEST if all(leads) else Standing.NARROWLY_BEST
            return Estimate(0.0, 0.0, 0.0), standing if leads else Standing.ALONE
        gap = self.gap(candidate, best, score)
        if self.leads(best, candidate, score):
            return gap, Standing.WORSE
        return gap, Standing.UNTESTED if math.isnan(gap.low) else Standing.TIED


def _clear(gap: Estimate) -> bool:
    return gap.low > 0 or gap.high < 0
