"""Exact silhouettes, against all cells."""

from itertools import pairwise

import numpy as np

from vae_eval.kernels import threads
from vae_eval.kernels.distances import PANEL, pack, single_precision, to_packed
from vae_eval.kernels.sums import distance_sums
from vae_eval.metrics.integration.neighborhoods import silhouette_of

_SPAN = 256 * PANEL
_WITHIN_SPAN = 32 * PANEL
_SLACK = 1.001
_MAX_COVARIANCE_DIMS = 256


def silhouettes(points: np.ndarray, members: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Return the silhouettes of the points in `rows`, among groups that cover all points. A group of one has 0.

    Only the nearest other group counts. A group's moments bound a point's mean distance to it, so most groups
    are ruled out without visiting their members.
    """
    sizes = np.array([len(group) for group in members])
    codes = np.empty(len(points), np.intp)
    codes[np.concatenate(members)] = np.repeat(np.arange(len(sizes)), sizes)
    (points,) = single_precision(points)
    points = points - points.mean(axis=0, dtype=np.float64).astype(np.float32)
    groups = threads.run(lambda group: _Group(points[group]), members)
    order = np.argsort(codes[rows], kind="stable")
    queries, codes = points[rows[order]], codes[rows[order]]
    panels = pack(queries)
    starts = np.searchsorted(codes, np.arange(len(sizes) + 1))
    within, between = np.empty(len(rows)), np.empty(len(rows))

    def sum_within(span: slice) -> None:
        group = groups[codes[span.start]].points
        within[span] = distance_sums(queries[span], group) / max(1, len(group) - 1)

    def sum_between(span: slice) -> None:
        span_panels, span_codes = panels[span.start // PANEL : -(-span.stop // PANEL)], codes[span]
        upper_bound = np.full(len(span_codes), np.inf)
        for code, group in enumerate(groups):
            np.minimum(
                upper_bound, group.bounds(span_panels, len(span_codes))[1], out=upper_bound, where=span_codes != code
            )
        closest = np.full(len(span_codes), np.inf)
        for code, group in enumerate(groups):
            near = np.flatnonzero(
                (group.bounds(span_panels, len(span_codes))[0] <= upper_bound * _SLACK) & (span_codes != code)
            )
            if len(near):
                closest[near] = np.minimum(
                    closest[near], distance_sums(queries[span][near], group.points) / sizes[code]
                )
        between[span] = closest

    pieces = [
        slice(i, min(i + _WITHIN_SPAN, stop))
        for start, stop in pairwise(starts)
        for i in range(start, stop, _WITHIN_SPAN)
    ]
    threads.run(sum_within, pieces, "Silhouettes within labels")
    height = min(_SPAN, PANEL * max(32, len(sizes)))
    threads.run(sum_between, threads.spans(len(rows), height), "Silhouettes across labels")
    values = np.empty(len(rows))
    values[order] = np.where(sizes[codes] > 1, silhouette_of(within, between), 0)
    return values


def cosine_silhouettes(directions: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return silhouettes by cosine distance, against all other classes pooled, for unit rows. A class of one has 0.

    Between unit vectors the cosine distance is half the squared Euclidean one, so its sum over a class follows
    from the class's sum and sum of squares. Centring first keeps small angles from cancelling.
    """
    centred = directions - directions.mean(axis=0)
    squares = np.einsum("ij,ij->i", centred, centred)
    sizes = np.bincount(codes)[codes]
    sums = np.column_stack([np.bincount(codes, column) for column in centred.T])
    to_same = sizes * squares + np.bincount(codes, squares)[codes] - 2 * np.einsum("ij,ij->i", centred, sums[codes])
    to_all = len(codes) * squares + squares.sum()
    within, between = to_same / np.maximum(1, sizes - 1), (to_all - to_same) / (len(codes) - sizes)
    return np.where(sizes > 1, silhouette_of(np.maximum(within, 0), np.maximum(between, 0)), 0)


class _Group:
    """A group's points, and the moments that bound the mean distance to them."""

    def __init__(self, points: np.ndarray) -> None:
        self.points = points
        centre = points.mean(axis=0, dtype=np.float64, keepdims=True)
        self.centre = centre.astype(np.float32)
        offsets = points - centre
        squares = np.einsum("ij,ij->i", offsets, offsets)
        self.variance, self.squares_std = squares.mean(), squares.std()
        worthwhile = points.shape[1] <= min(len(points), _MAX_COVARIANCE_DIMS)
        self.top_eigenvalue = np.linalg.eigvalsh(offsets.T @ offsets)[-1] / len(points) if worthwhile else self.variance

    def bounds(self, panels: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Bound the mean distance from each of `n` packed points.

        For the squared distance Y, Hölder's inequality gives `(E Y)³ / E Y² ≤ (E √Y)² ≤ E Y`.
        """
        to_centre = to_packed(self.centre, panels)[0, :n].astype(np.float64)
        mean = to_centre + self.variance
        deviation = self.squares_std + 2 * np.sqrt(to_centre * self.top_eigenvalue)
        lower = mean / (1 + (deviation / np.maximum(mean, 1e-100)) ** 2)
        return np.sqrt(np.maximum(lower, to_centre)), np.sqrt(mean)
