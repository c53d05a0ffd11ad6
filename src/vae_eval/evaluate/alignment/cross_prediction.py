"""Predict one modality from another, beside the baseline "this cell type's mean"."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from vae_eval._on_disk import Data
from vae_eval.data.labels import Labels
from vae_eval.data.names import listing, positions, unknown_key
from vae_eval.data.panels import members
from vae_eval.data.storage.matrix import Block, Matrix, dense
from vae_eval.evaluate.alignment.modalities import ModalityData
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.metrics.alignment.prediction import Agreement, profile_agreement
from vae_eval.metrics.stats import intervals
from vae_eval.results import Estimate, Result

_LEAST_TYPE_SIZE = 5


@dataclass(frozen=True)
class Target:
    """A modality to predict. With a `total`, each cell is scaled to it, and if `binary` first cut to 0 and 1."""

    view: ModalityData
    total: float | None = None
    binary: bool = False

    @property
    def matrix(self) -> Matrix:
        """The observed values."""
        assert self.view.matrix is not None
        return self.view.matrix

    def observed(self, rows: np.ndarray) -> Block:
        """Read cells on the scale of the comparison, with NaN for what was not measured."""
        block = self.matrix.read(rows)
        return self.scaled((block > 0).astype(np.float32) if self.binary else block, rows)

    def scaled(self, block: Block, rows: np.ndarray) -> Block:
        """Scale each of these cells to the common total, if there is one."""
        if self.view.panels is not None:
            return self.view.panels.scaled(block, rows, self.total)
        if self.total is None:
            return block
        totals = np.asarray(block.sum(axis=1)).ravel()
        return sparse.diags_array((self.total / np.where(totals > 0, totals, 1)).astype(np.float32)) @ block


def model_target(setup: Setup, view: ModalityData, rows: np.ndarray) -> Target:
    """Take depth out of counts and open regions: it is technical, and either side would correlate through it."""
    kind, stats = setup.inputs.kinds[view.name], setup.inputs.stats[view.name]
    if kind == "continuous":
        return Target(view)
    totals = (stats.detected if kind == "binary" else stats.totals)[rows]
    if view.panels is not None:
        totals = totals / view.panels.shares[view.panels.codes[rows]]
    return Target(view, float(np.median(totals)), kind == "binary")


def given_predictions(
    predictions: object, views: list[ModalityData], data: Data
) -> Iterator[tuple[Target, Matrix, np.ndarray]]:
    """Yield each predicted modality in the predicted features, the predictions, and each cell's row in them or -1."""
    if not isinstance(predictions, Mapping) or not predictions:
        raise TypeError("predictions must map each predicted modality's name to an AnnData or a DataFrame.")
    by_name = {view.name: view for view in views if view.matrix is not None}
    for name, table in predictions.items():
        if name not in by_name:
            raise unknown_key(name, "the modalities with values in X", by_name)
        where, view = f"predictions[{name!r}]", by_name[name]
        if isinstance(table, anndata.AnnData):
            matrix, cells = Matrix.of(table, owner=where), table.obs_names
        elif isinstance(table, pd.DataFrame):
            if text := [column for column, kind in table.dtypes.items() if not pd.api.types.is_numeric_dtype(kind)]:
                raise TypeError(f"{where} has columns that are not numeric ({listing(text)}). Keep the features only.")
            matrix, cells = (
                Matrix(table.to_numpy(np.float32, na_value=np.nan), table.columns.astype(str), where),
                table.index.astype(str),
            )
        else:
            raise TypeError(f"{where} must be an AnnData or a DataFrame, so that cells and features pair by name.")
        if matrix.features.empty or matrix.features.has_duplicates:
            raise ValueError(f"{where} has no features, or repeats some. Give each predicted feature one column.")
        rows = np.full(data.n_obs, -1)
        inside = data.obs_names.isin(cells) & view.present
        if not inside.any():
            raise ValueError(f"{where} shares no cell names with {name!r}. Index it by the cells' names.")
        rows[inside] = positions(data.obs_names[inside], cells, "cells", where)
        view = _with_features(view, matrix.features)
        if view.panels is not None:
            rows[np.count_nonzero(view.panels.holds, axis=1)[view.panels.codes] == 0] = -1
        yield Target(view), matrix, rows


def score_prediction(
    setup: Setup,
    target: Target,
    rows: np.ndarray,
    predicted: Iterable[np.ndarray],
    train: np.ndarray,
    labels: Labels | None,
) -> Result:
    """Score blocks of predictions for the ascending `rows`. The baseline is learned from the mask `train`."""
    codes = np.zeros(setup.data.n_obs, np.int32) if labels is None else labels.codes + 1
    n_groups, n_features = 1 if labels is None else 1 + len(labels.names), target.matrix.shape[1]
    learned = train & target.view.present
    learned_from = setup.sample(
        np.flatnonzero(learned) if learned.any() else rows,
        setup.preset.type_mean_cells,
        Stream.TYPE_MEANS,
        "type means",
    )
    baseline = _type_means(target, np.sort(learned_from), codes, n_groups)
    of_model, of_baseline = Agreement(n_features), Agreement(n_features)
    places = np.argsort(setup.shuffled(rows, Stream.PREDICTION_FOLDS))
    sums, start = np.zeros((2, n_groups, n_features)), 0
    panels = target.view.panels
    for block in predicted:
        span, start = slice(start, start + len(block)), start + len(block)
        observed, block, groups = (
            dense(target.observed(rows[span])),
            target.scaled(block, rows[span]),
            codes[rows[span]],
        )
        measured = True if panels is None else panels.measured(rows[span])
        if not (np.isfinite(block) & np.isfinite(observed)).all(where=measured):
            raise ValueError(f"The predicted or observed values of {target.view.name!r} hold NaN or infinity.")
        of_model.add(observed, block, places[span])
        of_baseline.add(observed, baseline[groups], places[span])
        for side, values in enumerate((observed, block)):
            sums[side] += members(groups, n_groups) @ (values if panels is None else np.nan_to_num(values))

    result = Result("align")
    sizes = _sizes(target, rows, codes, n_groups)
    types = 1 + np.flatnonzero(sizes[1:].max(axis=1) >= _LEAST_TYPE_SIZE)
    means = sums[:, types] / np.where(sizes[types] >= _LEAST_TYPE_SIZE, sizes[types], np.nan)
    columns: dict[str, np.ndarray] = {}
    few_types = f"Comparing cell-type means needs two types that differ, with {_LEAST_TYPE_SIZE} scored cells each."
    for prefix, errors, profiles in (("", of_model, means[1]), ("baseline_", of_baseline, baseline[types])):
        result.record(f"{prefix}prediction_mse", intervals.of_mean(errors.cell_errors))
        result.record(f"{prefix}prediction_pearson", errors.mean_pearson(), or_else="No observed feature varies.")
        agreement = profile_agreement(means[0], profiles) if len(types) > 1 else np.nan
        result.record(f"{prefix}type_mean_r", agreement, or_else=few_types)
        columns |= {f"{prefix}mse": errors.mse, f"{prefix}pearson": errors.pearson}
    gain, scale = intervals.of_mean(of_baseline.cell_errors - of_model.cell_errors), of_baseline.cell_errors.mean()
    skill = Estimate(*np.divide(gain, scale)) if scale > 0 else np.nan
    result.record("prediction_skill", skill, or_else="The cell types' means leave no error to improve on.")
    result.tables["per_feature"] = pd.DataFrame(columns, pd.Index(target.matrix.features, name="feature"))
    return result


def _with_features(view: ModalityData, features: pd.Index) -> ModalityData:
    assert view.matrix is not None
    columns = positions(features, view.matrix.features, "features", view.matrix.where)
    return replace(view, matrix=view.matrix.select(columns), panels=view.panels and view.panels.select(columns))


def _type_means(target: Target, rows: np.ndarray, codes: np.ndarray, n_groups: int) -> np.ndarray:
    """Average each type's cells. Unlabelled cells (group 0), and types without cells here, get the overall mean."""
    sums = np.zeros((n_groups, target.matrix.shape[1]))
    for span in target.matrix.spans(len(rows)):
        block = target.observed(rows[span])
        block = block if target.view.panels is None else np.nan_to_num(block)
        sums += dense(members(codes[rows[span]], n_groups) @ block)
    sizes = _sizes(target, rows, codes, n_groups)
    overall = sums.sum(axis=0) / np.maximum(sizes.sum(axis=0), 1)
    sizes[0] = 0
    return np.where(sizes > 0, sums / np.maximum(sizes, 1), overall).astype(np.float32)


def _sizes(target: Target, rows: np.ndarray, codes: np.ndarray, n_groups: int) -> np.ndarray:
    """Count each group's cells: in one column, or for each feature those that measured it."""
    if (panels := target.view.panels) is None:
        return np.bincount(codes[rows], minlength=n_groups)[:, None]
    return members(codes[rows], n_groups) @ members(panels.codes[rows], len(panels.holds)).T @ panels.holds
