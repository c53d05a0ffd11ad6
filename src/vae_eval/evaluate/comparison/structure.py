"""How much of the structure within batches an embedding keeps. It needs no labels and no encoder.

A stored embedding has seen all of a cell's molecules, and neighbours that share the cell's noise would seem to
predict them. So a scored cell's own coordinates are never used. PCA finds other cells that resemble what is kept of
it, and their neighbours in the embedding must predict what was withheld.

Neighbours part the common cell types even in one or two dimensions. So a linear readout must predict it too.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from vae_eval.data.names import name_hashes
from vae_eval.data.storage.matrix import Block, dense
from vae_eval.evaluate.comparison.runs import Live, undefined_for
from vae_eval.evaluate.molecules.cells import batch_codes, holds_molecules
from vae_eval.evaluate.setup.baseline import NO_BASELINE, USUAL_COMPONENTS, expression_matrices
from vae_eval.evaluate.setup.paired import Paired
from vae_eval.evaluate.setup.preprocessing import fit_normalisation
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.kernels import threads
from vae_eval.kernels.neighbors import nearest, nearest_others
from vae_eval.metrics.integration.cells import Undefined, members_of
from vae_eval.metrics.linalg.pca import fit_pca, fit_pcas
from vae_eval.metrics.molecules.smoothing import Withheld, tuned
from vae_eval.metrics.molecules.thinning import thin
from vae_eval.metrics.stats import intervals
from vae_eval.metrics.stats.jackknife import Jackknifed
from vae_eval.results import Result

_CELLS, _CELLS_PER_BATCH = 5_000, 1_000
_SCORED_SHARE = 5  # one cell in so many is scored, and no neighbourhood holds more of its batch
_SMALLEST_BATCH = 40
_NEIGHBOURS = 30
_STAND_INS = 2  # in each PCA
_SIZES = (10, USUAL_COMPONENTS)
_READ_OUT = 50  # the most directions of an embedding that the linear readout takes


class _Split(NamedTuple):
    """What PCA may see of the scored and the reference cells, and each scored cell's gain from given neighbours.

    `withheld` are the scored cells' other values, and `targets` the reference's in the same columns. The PCA to beat
    is made from the `whole` values of the reference, as the candidates were.
    """

    what: str
    scored: Block
    reference: Block
    gains: Callable[[np.ndarray], np.ndarray]
    withheld: np.ndarray
    targets: np.ndarray
    whole: Block


def compare_structure(live: Live, result: Result) -> None:
    """Record each run's gains as shares of the best PCA's."""
    setups = list(live.values())
    try:
        test = _Test(setups[0])
    except Undefined as reason:
        return undefined_for(live, "structure", str(reason))
    result.params["withheld"] = test.split.what
    embeddings = [setup.embedding.values[test.reference] for setup in setups]
    for name, measure, sizes in (
        ("structure_kept", test.gains, _SIZES),
        ("linear_structure_kept", test.linear_gains, _SIZES[:1]),  # more components always fit more
    ):
        pcas = [points[:, :size] for points in test.pcas for size in sizes]
        pca_gains = max(threads.run(measure, pcas), key=np.mean)
        if not intervals.of_mean(pca_gains).low > 0:
            nothing = f"PCA finds no structure within batches that withheld {test.split.what} bear out."
            for run in live:
                run.result.undefined([name], nothing)
            continue
        for run, gains in zip(live, threads.run(measure, embeddings), strict=True):
            share = gains.mean() / pca_gains.mean()
            score = Jackknifed(share, (share * pca_gains - gains) / pca_gains.sum())
            run.result.record(name, score.estimate(highest=math.inf))
            run.paired[name] = Paired(score)


class _Test:
    """Scored cells, their stand-ins among the `reference` (places in `Setup.cells`), and the reference's `pcas`."""

    def __init__(self, setup: Setup) -> None:
        scored, self.reference = _sample(setup)
        self.split = split = _split(setup, setup.cells[scored], setup.cells[self.reference])
        fits = fit_pcas(split.reference, USUAL_COMPONENTS, [False, True])
        if not all(len(fit.variances) for fit in fits):
            raise Undefined(NO_BASELINE)
        spaces = [(fit.project(split.scored), fit.project(split.reference)) for fit in fits]
        codes = batch_codes(setup, setup.cells)
        self._batches = []
        for cells, members in zip(
            *(members_of(codes[p], codes.max() + 1) for p in (scored, self.reference)), strict=True
        ):
            if len(cells):
                found = [nearest(points[members], _STAND_INS, queries[cells]).indices for queries, points in spaces]
                self._batches.append((cells, members, np.hstack(found)))
        if split.whole is not split.reference:
            fits = fit_pcas(split.whole, USUAL_COMPONENTS, [False, True])
        self.pcas = [fit.project(split.whole) for fit in fits]

    def gains(self, points: np.ndarray) -> np.ndarray:
        """Score the stand-ins' neighbours among these points of the reference cells."""
        neighbours = np.full((2 * _STAND_INS, self.split.scored.shape[0], _NEIGHBOURS), -1, np.int32)
        for cells, members, stand_ins in self._batches:
            k = min(_NEIGHBOURS, len(members) // _SCORED_SHARE)
            found = nearest_others(points[members], k, stand_ins.T.ravel()).indices
            neighbours[:, cells, :k] = members[found].reshape(len(neighbours), len(cells), k)
        return np.mean([self.split.gains(each) for each in neighbours], axis=0)

    def linear_gains(self, points: np.ndarray) -> np.ndarray:
        """Regress each batch on these points, and gain the covariance of the stand-ins' fit with what is withheld."""
        gains = np.zeros(self.split.scored.shape[0])
        for cells, members, stand_ins in self._batches:
            fit = fit_pca(points[members], _READ_OUT)
            basis = (fit.project(points[members]) / np.sqrt(fit.variances * (len(members) - 1))).astype(np.float32)
            fitted = basis[stand_ins].mean(axis=1) @ (basis.T @ self.split.targets[members])
            gains[cells] = (fitted * self.split.withheld[cells]).sum(axis=1)
        return gains


def _sample(setup: Setup) -> tuple[np.ndarray, np.ndarray]:
    """Draw scored and reference cells, as places in `setup.cells`: on large data, from a few batches."""
    places = np.flatnonzero(~setup.ood[setup.cells])
    codes = batch_codes(setup, setup.cells[places])
    sizes = np.bincount(codes)
    order = codes[np.sort(np.unique(codes, return_index=True)[1])]
    order = order[sizes[order] >= _SMALLEST_BATCH]
    wanted = np.minimum(sizes[order], _CELLS_PER_BATCH)
    chosen = order[np.cumsum(wanted) - wanted < _CELLS]
    if not len(chosen):
        raise Undefined(f"Structure within batches needs a batch of {_SMALLEST_BATCH} cells or more.")
    members = members_of(codes, len(sizes))
    batches = [places[members[code][: max(_CELLS_PER_BATCH, _CELLS // len(chosen))]] for code in chosen]
    scored = np.sort(np.concatenate([cells[::_SCORED_SHARE] for cells in batches]))
    return scored, np.setdiff1d(np.concatenate(batches), scored)


def _split(setup: Setup, scored: np.ndarray, reference: np.ndarray) -> _Split:
    """Withhold a fifth of each scored cell's molecules or, where the values count none, half of the genes."""
    matrices = expression_matrices(setup.shared_cache)
    if not matrices:
        raise Undefined(NO_BASELINE)
    rows = np.append(scored, reference)
    matrices[0].prefetch(rows)
    source, fitted = fit_normalisation(matrices[0], reference, choose_genes=True, expect_counts=False)
    raw, codes, n = source.raw(rows), batch_codes(setup, rows), len(scored)
    if not np.isfinite(raw.sum()):
        raise Undefined(NO_BASELINE)
    if source.is_counts:
        counts = sparse.csr_array(raw, dtype=np.float32, copy=True)
        counts.eliminate_zeros()
        if holds_molecules(counts, codes).all():
            kept, withheld = thin(counts[:n].sorted_indices(), setup.rng(Stream.THINNING))
            gains = _molecule_gains(withheld, counts[n:], codes)
            logs = _without_depth(source.transform(withheld), codes[:n]), _without_depth(fitted, codes[n:])
            return _Split("molecules", source.transform(kept), fitted, gains, *logs, fitted)
    names = matrices[0].features if source.genes is None else matrices[0].features[source.genes]
    order = np.argsort(name_hashes(names))
    values = source.transform(raw)
    seen, unseen = values[:, order[::2]], _without_depth(values[:, order[1::2]], codes)
    return _Split("genes", seen[:n], seen[n:], _gene_gains(unseen[:n], unseen[n:]), unseen[:n], unseen[n:], values[n:])


def _without_depth(block: Block, codes: np.ndarray) -> np.ndarray:
    """Regress out each batch's mean, and the share of genes detected: log values show it, and a model should not."""
    values = np.array(dense(block), np.float32)
    for rows in filter(len, members_of(codes, codes.max() + 1)):
        depth = np.vander(np.mean(values[rows] != 0, axis=1), 3)
        values[rows] -= np.float32(depth) @ (np.float32(np.linalg.pinv(depth, rcond=1e-4)) @ values[rows])
    return values


def _molecule_gains(
    withheld: sparse.csr_array, reference: sparse.csr_array, codes: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Gain nats per withheld molecule over the batch's mean profile."""
    n_scored = withheld.shape[0]
    if not (some := np.diff(withheld.indptr) > 0).any():
        raise Undefined("The cells have too few molecules to withhold any.")
    target = Withheld(withheld[some], codes[:n_scored][some], reference, codes[n_scored:])

    def gains(neighbours: np.ndarray) -> np.ndarray:
        values = np.zeros(n_scored)
        values[some] = tuned(target.smoothed(neighbours[some], np.ones((1, _NEIGHBOURS))))
        return values

    return gains


def _gene_gains(withheld: np.ndarray, reference: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Gain the covariance between a cell's withheld values and its neighbours'."""
    products = withheld @ reference.T
    return lambda neighbours: np.take_along_axis(products, neighbours, 1).mean(1, float, where=neighbours >= 0)
