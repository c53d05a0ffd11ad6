"""How far query cells lie from anything in the reference. A novelty above 1 is more than sampling explains.

Two views are judged, and the larger novelty counts. An embedding that was fitted to the reference often drops an
unknown type onto a known one, so the second view is a PCA of the expression of reference and query together.

The constants were chosen on the tuning data of `benchmarks.mapping`.
"""

from typing import NamedTuple

import numpy as np

from vae_eval.metrics.mapping.matching import Match, Pool, Reference, lengths
from vae_eval.metrics.stats.groups import ratio

FEWEST_QUERY_CELLS = 20
DOUBT = 0.1  # a novelty this near to 1 could have fallen on either side

# Neighbours in a larger query share more of their noise, so evidence is pooled widely among a limited number of cells.
# A population too rare for that has to lie further out, and a single cell further still.
_WIDE_CELLS, _WIDE_SIZE, _WIDE_STEPS = 1_000, 16, 3
_NARROW_CELLS, _NARROW_SIZE = 30_000, 8

# The gaps, in units of scatter, at which a novelty reaches 1.
_GAP, _NARROW_GAP, _LONE_GAP = 0.44, 0.84, 3.6
_GAP_WITHOUT_COUNTS = 0.35  # an embedding keeps only a part of what sets an unknown type apart
_CROWDED_GAP, _EXCESS = 0.32, (2.5, 3.5)  # less is asked as the query gets 12 to 33 times as dense as the reference
_DISPLACED = 2.2  # times those, a gap in the embedding counts whatever the batch effect
_ROUND_TRIP, _NARROW_ROUND_TRIP = 0.5, 0.95
_SHIFTS_ALLOWED = 2.5
_LEAST_COVERAGE = 0.4
_MISPLACED = 1.5
_OF_CHANCE = 0.75


class Novelty(NamedTuple):
    """Each query cell's `score`, and the evidence behind it.

    Attributes
    ----------
    embedded, expressed
        The matches in the embedding and, once each sample's shift is removed, in expression.
    misplaced
        Marks the cells that the embedding puts among other reference cells than those which they resemble.
    shifts
        Each sample's distance from the reference in expression, in units of the scatter between neighbours.
    """

    score: np.ndarray
    embedded: Match
    expressed: Match | None = None
    misplaced: np.ndarray | None = None
    shifts: np.ndarray | None = None


def novelty(
    embedding: tuple[np.ndarray, np.ndarray], expression: tuple[np.ndarray, np.ndarray] | None, samples: np.ndarray
) -> Novelty:
    """Score query cells that come in a random order. Each view is a pair: the reference, and the query."""
    embedded = _match(*embedding)
    wide, narrow = _pools(embedded)
    gaps = [wide.gap(embedded) / _GAP, narrow.gap(embedded) / _NARROW_GAP, _alone(embedded)]
    displaced = np.max(gaps, axis=0) / _DISPLACED

    plain = embedded if expression is None else _match(*expression)
    shifts = _shifts(plain, embedded, samples, np.exp(-np.maximum(wide.excess(embedded), 0)))
    shifted, sizes = Match(plain.reference, plain.points - shifts[samples]), lengths(shifts)
    pool, narrow = _pools(shifted)
    usual = _GAP_WITHOUT_COUNTS if expression is None else _GAP
    where_crowded = np.interp(pool.excess(shifted), _EXCESS, (usual, _CROWDED_GAP))
    scores = [displaced, np.minimum(_alone(plain), _alone(shifted))]
    rules = (pool, usual, where_crowded, _ROUND_TRIP), (narrow, _NARROW_GAP, _NARROW_GAP, _NARROW_ROUND_TRIP)
    for each, unit, needed, miss in rules:
        gap = np.minimum(each.gap(plain), each.gap(shifted))
        # A batch effect differs between cell types in proportion to its size.
        allowance = unit * _SHIFTS_ALLOWED * sizes[samples] / each.mean(shifted.scatter)
        scores += [gap / np.hypot(needed, allowance), np.minimum(gap / needed, each.round_trip(shifted) / miss)]
    score = np.max(scores, axis=0)
    if expression is None:
        return Novelty(score, embedded)

    profiles = plain.reference.points
    apart = [lengths(pool.mean((embedded.mean - match.mean) @ profiles)) for match in (plain, shifted)]
    by_chance = lengths(pool.mean(shifted.mean @ profiles))  # the reference's mean is the origin
    misplaced = np.minimum(*apart) > np.maximum(_MISPLACED * pool.mean(shifted.scatter), _OF_CHANCE * by_chance)
    return Novelty(score, embedded, shifted, misplaced, sizes / np.median(plain.scatter))


def _match(reference: np.ndarray, query: np.ndarray) -> Match:
    centre = reference.mean(axis=0, dtype=np.float64)  # so that an offset does not use up the digits
    return Match(Reference((reference - centre).astype(np.float32)), (query - centre).astype(np.float32))


def _pools(match: Match) -> tuple[Pool, Pool]:
    n_wide = min(_WIDE_CELLS, len(match.reference.points))
    return Pool(match.points, n_wide, _WIDE_SIZE, _WIDE_STEPS), Pool(match.points, _NARROW_CELLS, _NARROW_SIZE)


def _alone(match: Match) -> np.ndarray:
    return lengths(match.residuals) / match.scatter / _LONE_GAP


def _shifts(plain: Match, embedded: Match, samples: np.ndarray, overlap: np.ndarray) -> np.ndarray:
    """Estimate each sample's batch effect, from the cells that the embedding mixes with the reference.

    Only what several cell types share is a batch effect. A sample that covers too little of the reference's variety
    gets none, since it may be one unknown type.
    """
    reference = plain.reference
    order = np.argsort(samples, kind="stable")
    weights = overlap.astype(np.float64)[:, None]
    starts = np.flatnonzero(np.diff(samples[order], prepend=-1))

    def means(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat((weights * values)[order], starts) / np.add.reduceat(weights[order], starts)

    matched = embedded.mean @ reference.points
    by_embedding, by_expression = means(plain.points - matched), means(plain.residuals)
    # The embedding also matches cells to other batches of the reference than the nearest, which is no shift of theirs.
    shrinkage = np.minimum(1, 1.5 * ratio(lengths(by_expression), lengths(by_embedding)))
    variety = (means(matched**2) - means(matched) ** 2).sum(axis=1)
    broad = variety > _LEAST_COVERAGE * (reference.variance - np.mean(reference.scatter**2))
    return (by_embedding * np.nan_to_num(shrinkage * broad)[:, None]).astype(np.float32)
