"""Real against predicted cells, in principal components: their energy distance, copies, and a view for plots."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from vae_eval.data.storage.matrix import Block, dense
from vae_eval.evaluate.perturbation.inputs.predictions import Predictions
from vae_eval.evaluate.perturbation.inputs.screen import Screen
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.kernels import distances, threads
from vae_eval.metrics.perturbation.energy import energy_between

_COMPONENTS = 50
_FEWEST_CELLS, _MOST_CELLS = 20, 200
_RESERVED_SHARE = 4  # one cell in so many may serve to fit the components
_VALUES_AT_ONCE = 2**21
_COPY_DISTANCE = 0.1  # of the usual distance to the nearest real cell
_FEWEST_DIMENSIONS = 10  # with fewer, independent cells come that close
_VIEWED_CONDITIONS, _VIEWED_CELLS = 48, 100


@dataclass(frozen=True)
class CellSpace:
    """Samples of the `real`, `predicted` and `control` cells of each condition in `rows`, as principal components.

    The components are fitted on other real cells, since those that they are fitted on would seem more spread out.
    """

    screen: Screen
    rows: np.ndarray
    loadings: np.ndarray
    real: list[np.ndarray]
    predicted: list[np.ndarray] | None
    control: list[np.ndarray]
    mean_logs: np.ndarray

    @classmethod
    def of(cls, setup: Setup, screen: Screen, predictions: Predictions, rows: np.ndarray) -> CellSpace:
        """Sample and project the cells of these conditions."""
        bulks, order = screen.bulks, screen.order
        assert bulks is not None and order is not None
        size = int(np.clip(setup.preset.energy_cells // len(rows), _FEWEST_CELLS, _MOST_CELLS))
        if (bulks.sizes[rows] > size).any():
            setup.sizes["cells of a condition in its energy distance"] = size
        control_rows = screen.design.control_rows[rows]
        n_scored = np.zeros(len(bulks.sizes), int)
        n_scored[np.append(rows, control_rows)] = size
        n_scored = np.minimum(n_scored, bulks.sizes - bulks.sizes // _RESERVED_SHARE)
        # Spare cells of every condition take turns, the held-out ones and their controls most often.
        turn = (order.ranks - n_scored[order.codes]) * np.where(n_scored[order.codes] > 0, 1, _RESERVED_SHARE)
        spare = np.flatnonzero((turn >= 0) & (order.ranks < n_scored[order.codes] + setup.preset.energy_pca_cells))
        lots = setup.cache.name_hashes[order.rows[spare]]
        fitted = order.rows[spare[np.lexsort((lots, turn[spare]))[: setup.preset.energy_pca_cells]]]
        bulks.cells.matrix.prefetch(fitted, order.rows[turn < 0])
        sample = dense(bulks.cells.read_log(fitted))
        mean_logs = sample.mean(axis=0)
        loadings = _components(sample - mean_logs, setup.rng(Stream.SCREEN_PCA))

        def project(block: Block, sizes: np.ndarray) -> list[np.ndarray]:
            points = dense(block) @ loadings
            return np.split(points.astype(np.float32), np.cumsum(sizes)[:-1])

        def read(codes: np.ndarray) -> tuple[Block, np.ndarray]:
            chosen = [order.of_group(code)[: n_scored[code]] for code in codes]
            return bulks.cells.read_log(np.concatenate(chosen)), n_scored[codes]

        def batches(codes: np.ndarray) -> list[np.ndarray]:
            return [codes[span] for span in threads.spans(len(codes), max(1, _VALUES_AT_ONCE // size // len(loadings)))]

        def of_real(codes: np.ndarray) -> list[np.ndarray]:
            return [points for batch in batches(codes) for points in project(*read(batch))]

        groups, back = np.unique(control_rows, return_inverse=True)
        controls, predicted = of_real(groups), None
        if (sampler := predictions.sample_cells) is not None:
            predicted = [points for batch in batches(rows) for points in project(*sampler(batch, size))]
        return cls(screen, rows, loadings, of_real(rows), predicted, [controls[place] for place in back], mean_logs)

    def displacement(self, shifts: np.ndarray) -> np.ndarray:
        """Return how far these shifts, a row for each condition, move cells along the components."""
        assert self.screen.bulks is not None
        if self.screen.bulks.scaling.mean_of_logs:
            return shifts @ self.loadings
        # Shifts of summed counts become shifts of mean logs by the relation between the two over the genes.
        relation = np.sort(self.screen.control_profiles.mean(axis=0)), np.sort(self.mean_logs)
        grid = np.linspace(0, relation[0][-1] + 1e-6, 1024, dtype=np.float32)
        mean_log = np.interp(grid, *relation).astype(np.float32)
        before = self.screen.control_profiles[self.screen.design.conditions.groups[self.rows]]
        start, end = (
            np.clip(profiles / grid[1] + 0.5, 0, len(grid) - 1).astype(int) for profiles in (before, before + shifts)
        )
        return (mean_log[end] - mean_log[start]) @ self.loadings

    def moved_controls(self, shifts: np.ndarray) -> list[np.ndarray]:
        """Return the control cells, moved by a baseline's shifts."""
        return [cells + step for cells, step in zip(self.control, self.displacement(shifts), strict=True)]

    def energy(self, cells: list[np.ndarray] | None) -> np.ndarray:
        """Return the energy distance of these cells from the real ones or, for `None`, that of two real halves."""
        values = np.full(len(self.rows), np.nan)
        for place, real in enumerate(self.real if self.loadings.size else ()):
            points = real if cells is None else np.concatenate([real, cells[place]])
            cut = len(real) // 2 if cells is None else len(real)
            values[place] = energy_between(np.sqrt(distances.between(points, points)), slice(cut), slice(cut, None))
        return values

    def copied(self) -> np.ndarray:
        """Mark the conditions with predicted cells that all but coincide with real ones, more than real ones do."""
        copies, twins = np.zeros((2, len(self.rows)), int)
        if self.predicted is None or self.loadings.shape[1] < _FEWEST_DIMENSIONS:
            return copies > 0
        for place, (real, predicted) in enumerate(zip(self.real, self.predicted, strict=True)):
            squares = distances.between(real, np.concatenate([real, predicted]))
            np.fill_diagonal(squares, np.inf)
            nearest = squares[:, : len(real)].min(axis=1)
            limit = _COPY_DISTANCE**2 * np.sort(nearest)[len(real) // 2]
            copies[place], twins[place] = (squares[:, len(real) :].min(axis=1) < limit).sum(), (nearest < limit).sum()
        return (copies > 0) & (copies.sum() > 1 + 3 * twins.sum())

    def view(self, order: np.ndarray) -> pd.DataFrame:
        """Tabulate some cells of conditions spread over this `order`, along the true response and across it."""
        assert self.predicted is not None
        picks = np.linspace(0, len(order) - 1, min(len(order), _VIEWED_CONDITIONS)).round().astype(int)
        responses = self.displacement(self.screen.true[self.rows])
        tables, sizes = [], []
        for place in order[picks]:
            sets = [cells[place][:_VIEWED_CELLS] for cells in (self.control, self.real, self.predicted)]
            points = np.concatenate(sets) - sets[0].mean(axis=0)
            along = responses[place] / max(np.linalg.norm(responses[place]), 1e-12)
            # The first component, which has the most variance, with the response taken out.
            across = np.eye(len(along))[0] - along[0] * along
            tables.append(points @ np.column_stack([along, across / max(np.linalg.norm(across), 1e-12)]))
            sizes.append([len(cells) for cells in sets])
        index = self.screen.design.index[self.rows[order[picks]]]
        columns = {
            name: pd.Categorical(index.get_level_values(name)).repeat(np.sum(sizes, axis=1)) for name in index.names
        }
        source = pd.Categorical(["control", "real", "predicted"] * len(picks)).repeat(np.ravel(sizes))
        along, across = np.concatenate(tables).astype(np.float32).T
        return pd.DataFrame({**columns, "source": source, "along": along, "across": across})


def _components(centred: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return genes × leading principal components, by two steps of subspace iteration from random mixtures of cells."""
    gram = centred @ centred.T
    basis = rng.standard_normal((len(gram), min(len(gram), _COMPONENTS + 10)), np.float32)
    for _ in range(2):
        basis = np.linalg.qr(gram @ basis)[0]
    values, vectors = (
        part[..., ::-1][..., :_COMPONENTS] for part in np.linalg.eigh((basis.T @ gram @ basis).astype(float))
    )
    kept = values > 1e-5 * values[0]
    mixtures = basis @ (vectors[:, kept] / np.sqrt(values[kept])).astype(np.float32)
    mixtures *= np.sign(mixtures[np.abs(mixtures).argmax(axis=0), np.arange(kept.sum())])
    return centred.T @ mixtures
