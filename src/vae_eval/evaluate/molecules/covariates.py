"""Allow for what the model is told beside the counts, which its latent is meant to drop."""

from typing import NamedTuple

import numpy as np

from vae_eval.data.labels import BATCH_COLUMNS, customary_columns
from vae_eval.evaluate.labels.circularity import are_its_clusters
from vae_eval.evaluate.molecules.cells import batch_codes
from vae_eval.evaluate.molecules.smoothers import Space
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.metrics.labels.predictability import predictability
from vae_eval.metrics.stats.groups import explained_variance, group_means, levels_of

_MOSTLY = 0.5
_FEW_COMPONENTS = 10


class Covariates(NamedTuple):
    """The model's covariates, over the scored cells and then the reference cells.

    Attributes
    ----------
    groups
        The batch, combined with the conditions and categorical covariates. Neighbours are sought within a group.
    axes
        What the continuous covariates explain of the expression, in units of the spread that they leave.
    suspects
        The covariates that may hold the cell types. They are in neither, since they would hide the loss of those.
    """

    groups: np.ndarray
    axes: np.ndarray
    suspects: list[str]

    def added_to(self, space: Space) -> Space:
        """Put the continuous covariates before the dimensions of a latent or a PCA."""
        points = np.vstack(space)
        axes = self.axes * _spread(_centred(points, self.groups))
        scored, reference = np.split(np.hstack([axes, points], dtype=points.dtype), [len(space[0])])
        return scored, reference


def covariates(setup: Setup, rows: np.ndarray, pca: Space) -> Covariates:
    """Sort the covariates of these cells.

    One that the user has not called a batch is suspect if it predicts the labels or, without independent labels,
    explains most of the leading components of the `pca`.
    """
    components = np.vstack(pca)[:, :_FEW_COMPONENTS]
    technical: set[str | None] = set(customary_columns(setup.data.obs, BATCH_COLUMNS))
    technical.add(None if "batch_key" in setup.notes else setup.batch_key)
    technical.add(setup.screen.perturbation_key if setup.screen else None)
    columns, numbers = {}, {}
    for covariate in setup.inputs.model.covariates:
        values = setup.inputs.covariates[covariate.key][rows]
        if values.ndim > 1:  # sets of perturbed genes
            technical.add(covariate.key)
        elif covariate.categories is None and covariate.key != setup.batch_key:
            values = numbers[covariate.key] = values.astype(float)
        columns[covariate.key] = levels_of(values)
    if setup.batch_key is not None:
        columns[setup.batch_key] = batch_codes(setup, rows)
    known = _joint([codes for key, codes in columns.items() if key in technical], len(rows))

    def holds_types(codes: np.ndarray) -> bool:
        if setup.labels is not None and predictability(setup.labels.codes[rows], codes) > _MOSTLY:
            return True
        before, after = (explained_variance(components, each) for each in (known, _joint([known, codes], len(rows))))
        return after - before > _MOSTLY * (1 - before) and (setup.labels is None or are_its_clusters(setup))

    suspects = [key for key, codes in columns.items() if key not in technical and holds_types(codes)]
    groups = _joint([codes for key, codes in columns.items() if key not in (*suspects, *numbers)], len(rows))
    continuous = [values for key, values in numbers.items() if key not in suspects]
    return Covariates(groups, _axes(continuous, components, groups), suspects)


def _axes(continuous: list[np.ndarray], components: np.ndarray, groups: np.ndarray) -> np.ndarray:
    if not continuous:
        return np.empty((len(groups), 0))
    design, components = _centred(np.column_stack(continuous), groups), _centred(components, groups)
    design /= np.maximum(design.std(axis=0), 1e-12)
    fitted = design @ np.linalg.lstsq(design, components)[0]
    directions = np.linalg.svd(fitted, full_matrices=False).Vh[: len(continuous)]
    return fitted @ directions.T / _spread(components - fitted)


def _centred(points: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return points - group_means(groups, points.T, np.ones(len(groups)), groups.max() + 1).T[groups]


def _spread(centred: np.ndarray) -> float:
    return float(np.sqrt(centred.var(axis=0).sum()))


def _joint(columns: list[np.ndarray], n_cells: int) -> np.ndarray:
    joint = np.zeros(n_cells, np.int64)
    for codes in columns:
        joint = np.unique(joint * (codes.max() + 1) + codes, return_inverse=True)[1]
    return joint
