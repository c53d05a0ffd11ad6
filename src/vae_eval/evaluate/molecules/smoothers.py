"""The baselines for withheld molecules: the counts of neighbours in a PCA, tuned on other cells."""

import itertools

import numpy as np
from scipy import sparse

from vae_eval.data.storage.readers import take_block
from vae_eval.evaluate.setup.baseline import NAMES, USUAL_COMPONENTS, hstack
from vae_eval.evaluate.setup.preprocessing import fit_normalisation
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.kernels import threads
from vae_eval.metrics.linalg.pca import fit_pcas
from vae_eval.metrics.molecules.smoothing import MOST_NEIGHBOURS, PRIOR_MOLECULES, WEIGHTINGS, Withheld, tuned

Space = tuple[np.ndarray, np.ndarray]  # the scored cells, and the reference cells

_SIZES = (10, USUAL_COMPONENTS)
_NEIGHBOURS = 30
# More than a fifth of a batch is no neighbourhood, and would look alike in any embedding.
_LARGEST_SHARE = 5
_FEWEST_NEIGHBOURS = 5
_LARGE_BATCH = 1_000


def principal_components(
    setup: Setup, name: str, scored: np.ndarray, reference: np.ndarray, kept: sparse.csr_array, n_components: int
) -> dict[str, Space]:
    """Fit plain and scaled PCAs to the reference alone, so that no withheld molecule shapes their axes.

    They are of the modality `name` and, as the encoder reads them all, of all modalities together.
    """
    fitted, queries = {}, {}
    for key, matrix in setup.inputs.matrices.items():
        counts = setup.inputs.kinds[key] != "continuous"
        source, fitted[key] = fit_normalisation(matrix, reference, choose_genes=True, expect_counts=counts)
        queries[key] = source.transform(kept) if key == name else source.read(scored)
    views = {"": [name], **({" of all modalities": list(fitted)} if len(fitted) > 1 else {})}

    def fit(keys: list[str]) -> list[Space]:
        block, query = (hstack([blocks[key] for key in keys]) for blocks in (fitted, queries))
        cap = setup.preset.smoother_pca_cells
        sample = block if block.shape[0] <= cap else take_block(block, np.arange(cap), None)
        pcas = fit_pcas(sample, n_components, [variant == "scaled_pca" for variant in NAMES])
        return threads.run(lambda pca: (pca.project(query), pca.project(block)), pcas)

    by_view = dict(zip(views, threads.run(fit, list(views.values()), "Computing the PCA"), strict=True))
    spaces = {(variant, view): by_view[view][place] for place, variant in enumerate(NAMES) for view in views}
    usable = all(queries.size for queries, _ in spaces.values())
    return {NAMES[variant] + view: space for (variant, view), space in spaces.items()} if usable else {}


class Smoothers:
    """Every setting of the smoother, and the same 30 neighbours in the latent and in each PCA, scored cell by cell."""

    def __init__(self, target: Withheld, pcas: dict[str, Space], latent: Space) -> None:
        self._target, self._n_dims = target, latent[0].shape[1]
        self._limits = np.minimum(target.batch_sizes // _LARGEST_SHARE, _NEIGHBOURS)
        spaces = {
            (name, size): (queries[:, :size], points[:, :size])
            for name, (queries, points) in pcas.items()
            for size in dict.fromkeys((*_SIZES, self._n_dims))
        }
        *scores, (_, self._latent) = threads.run(
            lambda job: self._score(*job),
            [*((space, size in _SIZES) for (_, size), space in spaces.items()), (latent, False)],
        )
        self._close = {key: close for key, (_, close) in zip(spaces, scores, strict=True)}
        self._grids = {
            f"{name}, {size} components": grid
            for (name, size), (grid, _) in zip(spaces, scores, strict=True)
            if grid is not None
        }
        if len(target.batch_sizes) > 1 and np.median(target.batch_sizes[target.batches]) < _LARGE_BATCH:
            name, size = max((key for key in spaces if key[1] in _SIZES), key=lambda key: self._close[key].sum())
            anywhere = target.neighbours(*spaces[name, size], None)
            self._grids[f"{name}, {size} components, across batches"] = self._grid(anywhere)

    def gains(self) -> dict[str, np.ndarray]:
        """Return each cell's gain under the tuned `smoother`, and from close neighbours in the `latent` and in PCAs.

        Those PCAs have the `same_size` as the latent, or the `usual_size` of 10 or 30. Small batches have NaN there.
        """
        close = {
            "latent": self._latent,
            "same_size": np.vstack([gains for (_, size), gains in self._close.items() if size == self._n_dims]),
            "usual_size": np.vstack([gains for (_, size), gains in self._close.items() if size in _SIZES]),
        }
        large = self._limits[self._target.batches] >= _FEWEST_NEIGHBOURS
        return {
            "smoother": tuned(np.vstack(list(self._grids.values()))),
            **{name: np.where(large, tuned(gains * large), np.nan) for name, gains in close.items()},
        }

    @property
    def best(self) -> str:
        """The smoother that is best over all cells, in words."""
        settings = list(itertools.product(self._grids, WEIGHTINGS, PRIOR_MOLECULES))
        space, weighting, prior = settings[np.vstack(list(self._grids.values())).sum(axis=1).argmax()]
        return f"{space}, {weighting}, {prior:,} molecules of the mean profile"

    def _score(self, space: Space, with_grid: bool) -> tuple[np.ndarray | None, np.ndarray]:
        target = self._target
        found = target.neighbours(*space, np.minimum(target.batch_sizes, MOST_NEIGHBOURS if with_grid else _NEIGHBOURS))
        grid = self._grid(found) if with_grid else None
        limits = self._limits[target.batches]
        if grid is not None and (limits == _NEIGHBOURS).all():
            return grid, np.split(grid, len(WEIGHTINGS))[list(WEIGHTINGS).index(f"{_NEIGHBOURS} neighbours")]
        close = np.where(np.arange(found.shape[1]) < limits[:, None], found, -1)
        return grid, target.smoothed(close, np.ones((1, found.shape[1])))

    def _grid(self, neighbours: np.ndarray) -> np.ndarray:
        return self._target.smoothed(neighbours, np.array(list(WEIGHTINGS.values())))
