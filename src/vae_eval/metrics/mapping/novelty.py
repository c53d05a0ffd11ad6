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

# Neighbours in a larger query share more of their noise, so pooling cancels less. Evidence is therefore pooled among
# a limited number of cells. A population too rare for that has to lie further out, and a single cell further still.
_COARSE_CELLS, _FINE_CELLS = 1_000, 30_000
_FINE, _ALONE = 2.0, 7.0

_GAP = 0.52
_ROUND_TRIP = 0.8
_SHIFTS_ALLOWED = 2.5
_LEAST_COVERAGE = 0.4
_EMBEDDING_GAP = 1.1
_CROWDED_GAP = 0.45
_EXCESS = 3.0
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
    pools = _pools(embedded)
    excess = pools[0][0].excess(embedded)
    gaps = [pool.gap(embedded) / factor for pool, factor in pools]
    score = np.max([*gaps, _alone(embedded)], axis=0) / _EMBEDDING_GAP
    score = np.maximum(score, np.minimum(gaps[0] / _CROWDED_GAP, excess / _EXCESS))
    if expression is None:
        return Novelty(score, embedded)

    plain = _match(*expression)
    shifts = _shifts(plain, embedded, samples, np.exp(-np.maximum(excess, 0)))
    shifted = Match(plain.reference, plain.points - shifts[samples])
    sizes = lengths(shifts)
    score = np.maximum(score, np.minimum(_alone(plain), _alone(shifted)) / _GAP)
    pools = _pools(shifted)
    for pool, factor in pools:
        gap, scatter = pool.gap(shifted) / _GAP, pool.mean(shifted.scatter)
        # A batch effect differs between cell types in proportion to its size.
        beyond_shift = gap * scatter / np.hypot(scatter, _SHIFTS_ALLOWED * sizes[samples])
        unexplained = np.maximum(beyond_shift, np.minimum(gap, pool.round_trip(shifted) / _ROUND_TRIP))
        score = np.maximum(score, np.minimum(pool.gap(plain) / _GAP, unexplained) / factor)

    pool, profiles = pools[0][0], plain.reference.points
    apart = [lengths(pool.mean((embedded.mean - match.mean) @ profiles)) for match in (plain, shifted)]
    by_chance = lengths(pool.mean(shifted.mean @ profiles))  # the reference's mean is the origin
    misplaced = np.minimum(*apart) > np.maximum(_MISPLACED * pool.mean(shifted.scatter), _OF_CHANCE * by_chance)
    return Novelty(score, embedded, shifted, misplaced, sizes / np.median(plain.scatter))


def _match(reference: np.ndarray, query: np.ndarray) -> Match:
    centre = reference.mean(axis=0, dtype=np.float64)  # so that an offset does not use up the digits
    return Match(Reference((reference - centre).astype(np.float32)), (query - centre).astype(np.float32))


def _pools(match: Match) -> list[tuple[Pool, float]]:
    """Return the pools, each with the factor by which it asks for more."""
    n_coarse = min(_COARSE_CELLS, len(match.reference.points))
    fine = [(Pool(match.points, _FINE_CELLS), _FINE)] if len(match.points) > n_coarse else []
    return [(Pool(match.points, n_coarse), 1.0), *fine]


def _alone(match: Match) -> np.ndarray:
    return lengths(match.residuals) / match.scatter / _ALONE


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
