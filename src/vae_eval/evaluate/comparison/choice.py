"""Choose among the candidates by all their scores, and say the choice in words."""

import math

from vae_eval.data.names import listing
from vae_eval.evaluate.comparison.candidates import Candidate
from vae_eval.evaluate.comparison.ranking import ASPECTS, Ranking, allowance, oriented
from vae_eval.evaluate.comparison.runs import SCORES
from vae_eval.results.display import number
from vae_eval.results.scores import Standing

# A candidate that lies this far behind PCA or a rival has lost structure. Sound models lie well within each.
_LOSSES = {"macro_f1": 0.15, "label_conservation": 0.15, "structure_kept": 0.25, "linear_structure_kept": 0.4}
_OF_STRUCTURE = ("predicted responses", "cell types", "structure within batches")
_MOST_EXPLAINED = 4
# Noise that is added to a latent buys up to twice as much mixing as it costs structure. It must not pay.
_WEIGHTS = {"batch mixing": 0.5}


def check_structure(candidates: list[Candidate]) -> dict[Candidate, str]:
    """Take out of the ranking by mixing whatever is not shown to keep structure, since noise mixes perfectly.

    Labels show that where they rank a candidate, and else what was withheld. Returns the candidates that are shown
    to have lost structure, each with the evidence.
    """
    lost: dict[Candidate, str] = {}
    for score, margin in _LOSSES.items():
        # Labels that a candidate may have been told set no standard for the others.
        fair = [c for c in candidates if c.is_ranked(score) and "labels_seen" not in c.result.notes]
        standards = {repr(c.name): c.value(score) for c in fair}
        pcas = [c.value(f"pca_{score}") for c in fair if c.is_ranked(f"pca_{score}")]
        standards["the best PCA"] = max(pcas, default=-math.inf)
        if is_share := score in SCORES["structure"]:
            standards = {"PCA": 1.0}
        name, best = max(standards.items(), key=lambda item: item[1])
        for candidate in candidates:
            judged = candidate.is_ranked(score) and not (is_share and candidate.is_ranked("macro_f1"))
            if judged and candidate.over_cells[score].high < best - margin:
                lost.setdefault(candidate, f"{score} {number(candidate.value(score))}, where {name} has {number(best)}")
    mixing = ASPECTS["batch mixing"]
    for candidate in candidates:
        unknown = not any(map(candidate.is_ranked, _LOSSES))
        if (candidate in lost or unknown) and any(map(candidate.is_ranked, mixing)):
            candidate.unranked |= set(mixing)
            why = "neither labels nor X show that it keeps any" if unknown else "it loses"
            candidate.result.notes["mixing"] = (
                f"{candidate.name!r} is not ranked by mixing, which noise would win: {why} structure."
            )
    return lost


class Choice:
    """The candidate to use, if any, and each one's standing over all scores.

    One candidate beats another if it clearly leads in something and clearly trails in nothing. Of those that none
    beats, the `chosen` one falls least short of the best values, in units of what another seed could change.
    """

    def __init__(self, ranking: Ranking, lost: dict[Candidate, str]) -> None:
        self._ranking, self._lost = ranking, lost
        self._entrants = [c for c in ranking.candidates if any(map(c.is_ranked, self._scores))]
        sound = [c for c in self._entrants if c not in lost] or self._entrants
        unbeaten = [c for c in sound if not any(self._beats(rival, c) for rival in sound)] or sound
        self.chosen = min(unbeaten, key=lambda c: self._shortfall(c, unbeaten), default=None)
        self.standings = {c: self._standing(c) for c in ranking.candidates if c is not self.chosen}
        if self.chosen in lost:  # and so have all the others
            self.standings |= dict.fromkeys(self._entrants, Standing.LOST)
        elif self.chosen is not None:
            others = set(self.standings.values())
            self.standings[self.chosen] = next(
                (own for other, own in _BY_RIVALS.items() if other in others), Standing.ALONE
            )

    @property
    def main_scores(self) -> list[str]:
        """For each aspect, the first score that ranks two candidates."""
        ranking = self._ranking
        firsts = ([s for s in scores if len(ranking.ranked(s)) > 1][:1] for scores in ASPECTS.values())
        return [score for first in firsts for score in first]

    def lines(self) -> list[str]:
        """Say which candidate to use, and what stands against each of the others."""
        chosen = self.chosen
        if chosen is None:
            return ["No candidate can be recommended: no score shows what structure they keep. Pass label_key."]
        by_standing = {
            kind: [c for c, standing in self.standings.items() if standing == kind and c is not chosen]
            for kind in Standing
        }
        tied, untested = (listing(c.name for c in by_standing[kind]) for kind in (Standing.TIED, Standing.UNTESTED))
        lines = [
            {
                Standing.LOST: f"Use none of them: even {chosen.name!r} loses structure ({self._lost.get(chosen)}).",
                Standing.ALONE: f"{chosen.name!r} has no rival that it can be compared with.",
                Standing.BEST: f"{chosen.name!r} is best: use it.",
                Standing.BALANCED: f"{chosen.name!r} is best on balance: use it, unless a trade-off matters more.",
                Standing.NARROWLY_BEST: f"{chosen.name!r} is best, but not clearly.",
            }[self.standings[chosen]]
        ]
        if tied:
            lines.append(f"{tied} cannot be told apart from it, and may serve as well.")
        if untested:
            lines.append(f"There is too little data to test {untested} against it.")
        for kind, verb in ((Standing.TRADE_OFF, "a trade-off"), (Standing.WORSE, "worse")):
            explained = [c for c in by_standing[kind] if c.role == "candidate"][:_MOST_EXPLAINED]
            lines += [f"{c.name!r} is {verb}: {self._reason(c, chosen)}." for c in explained]
            if rest := [c.name for c in by_standing[kind] if c not in explained]:
                lines.append(f"{'Also ' + verb if explained else verb.capitalize()}: {listing(rest)}.")
        if apart := by_standing[Standing.NOT_COMPARABLE] + by_standing[Standing.UNDEFINED]:
            lines.append(f"{listing(c.name for c in apart)} could not be ranked: see the notes.")
        return lines

    @property
    def _scores(self) -> list[str]:
        return [score for scores in ASPECTS.values() for score in scores]

    def _leads(self, first: Candidate, second: Candidate) -> dict[str, str]:
        """Give the first score of each aspect in which the first clearly leads. Lost structure buys no other lead."""
        aspects = _OF_STRUCTURE if first in self._lost and second not in self._lost else ASPECTS
        leads = {aspect: [s for s in ASPECTS[aspect] if self._ranking.leads(first, second, s)] for aspect in aspects}
        return {aspect: scores[0] for aspect, scores in leads.items() if scores}

    def _beats(self, first: Candidate, second: Candidate) -> bool:
        return bool(self._leads(first, second)) and not self._leads(second, first)

    def _own_leads(self, candidate: Candidate, rival: Candidate) -> list[str]:
        """List the aspects that the rival has no score in, and in which the candidate is first and ahead of some."""
        return [
            aspect
            for other in self._entrants
            for aspect, score in self._leads(candidate, other).items()
            if self._ranking.top(score) is candidate and not rival.is_ranked(score) and candidate not in self._lost
        ]

    def _shortfall(self, candidate: Candidate, among: list[Candidate]) -> float:
        total = 0.0
        for aspect, scores in ASPECTS.items():
            for score in [score for score in scores if all(c.is_ranked(score) for c in among)][:1]:
                best = max(oriented(score, c.value(score)) for c in among)
                gap = best - oriented(score, candidate.value(score))
                total += _WEIGHTS.get(aspect, 1) * gap / allowance(score, *among)
        return total

    def _standing(self, candidate: Candidate) -> Standing:
        chosen = self.chosen
        shared = [s for s in self._scores if chosen is not None and candidate.is_ranked(s) and chosen.is_ranked(s)]
        if candidate.role == "ceiling":
            return Standing.CEILING
        if chosen is None or not shared:
            defined = any(not math.isnan(candidate.value(score)) for score in self._ranking.scores)
            return Standing.NOT_COMPARABLE if defined else Standing.UNDEFINED
        if self._leads(candidate, chosen):
            return Standing.TRADE_OFF
        if self._leads(chosen, candidate) or (candidate in self._lost and chosen not in self._lost):
            return Standing.TRADE_OFF if self._own_leads(candidate, chosen) else Standing.WORSE
        untested = all(math.isnan(self._ranking.gap(candidate, chosen, score).low) for score in shared)
        return Standing.UNTESTED if untested else Standing.TIED

    def _reason(self, candidate: Candidate, chosen: Candidate) -> str:
        def against(leads: dict[str, str]) -> list[str]:
            return [
                f"{aspect} ({score} {_two(candidate.value(score), chosen.value(score))})"
                for aspect, score in leads.items()
            ]

        ahead = [*against(self._leads(candidate, chosen)), *dict.fromkeys(self._own_leads(candidate, chosen))]
        parts = [f"it leads in {_joined(ahead)}"] if ahead else []
        if candidate in self._lost:
            parts.append(f"it loses structure ({self._lost[candidate]})")
        elif behind := against(self._leads(chosen, candidate)):
            parts.append(f"it trails in {_joined(behind)}")
        return ", but ".join(parts)


# The standing of the chosen candidate follows from the first of these that any rival has.
_BY_RIVALS = {
    Standing.TRADE_OFF: Standing.BALANCED,
    Standing.TIED: Standing.NARROWLY_BEST,
    Standing.UNTESTED: Standing.NARROWLY_BEST,
    Standing.WORSE: Standing.BEST,
}


def _joined(phrases: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(phrases[:-1]), phrases[-1])))


def _two(value: float, other: float) -> str:
    """Write two values so that they can be told apart."""
    texts = [f"{each:,.1f}" if abs(each) >= 100 else number(each) for each in (value, other)]
    return " against ".join(texts)
