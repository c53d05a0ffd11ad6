"""Predicted shifts, from a table of shifts or from predicted cells."""

from dataclasses import dataclass, field

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from vae_eval.data.labels import MAX_LEVELS, Labels, encode
from vae_eval.data.names import listing, obs_column, positions
from vae_eval.data.perturbations import MOST_CONDITIONS
from vae_eval.data.scale import DESCRIPTIONS, scale_of
from vae_eval.data.storage.matrix import Matrix, dense
from vae_eval.evaluate.perturbation.screen import Pseudobulks, Screen, Values, log_noise, sample_of
from vae_eval.evaluate.setup.conditions import Design, ScreenKeys
from vae_eval.kernels.group_sums import GroupSums
from vae_eval.metrics.perturbation.shifts import shift_pearson
from vae_eval.metrics.perturbation.summing import sum_groups, unlogged

_MISSING = "no prediction"
_FEWEST_GENES = 2
_LIKE_A_PROFILE = 0.9


@dataclass(frozen=True)
class Predictions:
    """A predicted shift for each condition of the screen, or else the reason why there is none.

    `genes` masks the genes that were predicted, and `noise` is the sampling variance that predicted cells bring.
    """

    shifts: np.ndarray
    skip_reasons: np.ndarray
    genes: np.ndarray
    noise: np.ndarray
    notes: dict[str, str] = field(default_factory=dict)

    @classmethod
    def blank(cls, screen: Screen) -> "Predictions":
        """Start with nothing predicted."""
        n, n_genes = screen.true.shape
        return cls(
            np.zeros((n, n_genes), np.float32), np.full(n, _MISSING, object), np.ones(n_genes, bool), np.zeros(n)
        )


def common_genes(genes: pd.Index, predicted: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    """Find the genes that both sides have, among the data's and among the predicted ones."""
    if genes.equals(predicted):
        return np.arange(len(genes)), np.arange(len(genes))
    shared = genes[genes.isin(predicted)]
    if len(shared) < _FEWEST_GENES:
        raise ValueError(
            f"The predictions' genes ({listing(predicted)}) are not the data's ({listing(genes)}). "
            "Predictions must have a column for each gene, under the same name."
        )
    in_data = positions(shared, genes, "genes", "adata.var_names")
    return in_data, positions(shared, predicted, "genes", "the predictions")


def from_table(table: pd.DataFrame, screen: Screen) -> Predictions:
    """Match a table of shifts by name. A row without a group holds for every group."""
    design = screen.design
    matched = Predictions.blank(screen)
    if not all(map(pd.api.types.is_numeric_dtype, table.dtypes.unique())):
        raise ValueError(
            "predictions must hold numbers only, with the perturbations as its index and genes as columns."
        )
    if all(isinstance(label, tuple) for label in table.index):  # a list of pairs makes a flat index
        table = table.set_axis(pd.MultiIndex.from_tuples(list(table.index)))
    if table.index.nlevels > (1 if design.groups is None else 2):
        raise ValueError("Index predictions by perturbation or, with groupby, by (perturbation, group).")
    columns = table.columns.astype(str)
    labelled = table.index.get_level_values(0)
    known = design.perturbations.labels.names
    # Targets are genes too, so a transposed table would match in part.
    if (
        labelled.isin(design.genes).sum() > columns.isin(design.genes).sum()
        and columns.isin(known).mean() > labelled.isin(known).mean()
    ):
        raise ValueError("predictions has the genes as its rows. Transpose it, to perturbations × genes.")
    data_genes, predicted_genes = common_genes(design.genes, columns)
    values = table.to_numpy(np.float32, na_value=np.nan)
    if not np.array_equal(predicted_genes, np.arange(table.shape[1])):
        values = values[:, predicted_genes]
    labels = encode(labelled, "predictions' labels", most=MOST_CONDITIONS)
    if table.index.nlevels == 2:
        places = [_places(design, labels, _group_codes(design, table.index.get_level_values(1)))]
    else:
        places = [_places(design, labels, np.full(len(table), group)) for group in range(design.n_groups)]
    conditions, rows = np.concatenate(places), np.tile(np.arange(len(table)), len(places))
    inside = (conditions >= 0) & (conditions < len(design.conditions))
    conditions, rows = conditions[inside], rows[inside]
    _check_match(design, labels, len(rows), matched)

    broken = ~np.isfinite(values).all(axis=1)[rows]
    if broken.any():
        raise ValueError(
            f"The predictions for {design.listing(conditions[broken])} hold NaN or infinite values. "
            "Drop those rows, or those genes."
        )
    source = np.zeros(len(design.conditions), int)
    source[conditions] = rows
    again = rows != source[conditions]
    twice = conditions[again][(values[rows[again]] != values[source[conditions[again]]]).any(axis=1)]
    if len(twice):
        raise ValueError(
            f"predictions has differing rows for {design.listing(np.unique(twice))}, perhaps under different "
            "spellings. Keep one row for each perturbation."
        )
    if screen.cells is not None and values.min() >= 0:
        control = screen.cells.profiles(screen.cells.whole).mean(axis=0)[data_genes]
        if shift_pearson(control, values[rows].mean(axis=0))[0] > _LIKE_A_PROFILE:
            raise ValueError(
                "predictions holds expression profiles, not shifts. Subtract the predicted control's profile."
            )
    for condition, row in zip(conditions, rows, strict=True):
        matched.shifts[condition, data_genes] = values[row]
    matched.skip_reasons[conditions] = ""
    matched.genes[:] = np.isin(np.arange(len(design.genes)), data_genes)
    return matched


def as_table(predictions: anndata.AnnData, keys: ScreenKeys) -> pd.DataFrame:
    """Read an AnnData whose rows are shifts."""
    levels = [obs_column(predictions, key, "predictions.obs") for key in (keys.perturbation_key, keys.groupby) if key]
    values = dense(Matrix.of(predictions, owner="predictions").read(np.arange(predictions.n_obs)))
    return pd.DataFrame(values, pd.MultiIndex.from_arrays(levels), predictions.var_names)


def from_cells(
    predictions: anndata.AnnData, screen: Screen, keys: ScreenKeys, layer: str | None, declared: Values | None
) -> Predictions:
    """Take shifts from predicted cells, against their own controls or else the real ones that the truth leaves."""
    design, cells = screen.design, screen.cells
    assert cells is not None
    matrix = Matrix.of(predictions, layer if layer in list(predictions.layers) else None, "predictions")
    matrix = matrix.select(common_genes(design.genes, predictions.var_names)[1])
    key = keys.perturbation_key
    column = obs_column(predictions, key, "predictions.obs")
    labels = encode(column, f"values of predictions.obs[{key!r}]", most=MAX_LEVELS + len(design.perturbations.targets))
    logged = _is_logged(matrix, cells, declared)
    groups = np.zeros(predictions.n_obs, int)
    if keys.groupby is not None:
        groups = _group_codes(design, obs_column(predictions, keys.groupby, "predictions.obs"))
    n = len(design.conditions)
    profiles = np.empty((n + design.n_groups, matrix.shape[1]), np.float32)
    present, noise = np.empty(len(profiles), bool), np.empty(len(profiles))

    def keep(span: slice, sums: GroupSums) -> None:
        rates = sums.rates()
        profiles[span], present[span] = np.log1p(rates), sums.sizes > 0
        noise[span] = log_noise(rates, sums.variances()).sum(axis=1)

    sum_groups(matrix, _places(design, labels, groups), len(profiles), keep, logged=logged)
    matched = Predictions(
        profiles[:n], np.where(present[:n], "", _MISSING).astype(object), np.ones(matrix.shape[1], bool), noise[:n]
    )
    _check_match(design, labels, present[:n].sum(), matched)

    # Some scorers have the real controls copied in. Their noise is shared with the truth, and would count as agreement.
    has_controls = present[n:] & ~np.isclose(profiles[n:], cells.profiles(cells.whole), atol=1e-4).all(axis=1)
    controls = np.where(has_controls[:, None], profiles[n:], cells.other_half)
    for row in np.flatnonzero(present[:n]):
        profiles[row] -= controls[design.conditions.groups[row]]
    origins = ["the predicted control cells"] * int(has_controls.any())
    origins += ["the half of the real controls that the true shifts do not use"] * int(not has_controls.all())
    matched.notes["controls"] = f"Predicted shifts start from {' or, where there are none, '.join(origins)}."
    return matched


def _group_codes(design: Design, values: pd.Index | pd.Series) -> np.ndarray:
    assert design.groups is not None
    groups = encode(values, "predictions' groups")
    return np.append(pd.Index(design.groups.names).get_indexer(groups.names), -1)[groups.codes]


def _places(design: Design, labels: Labels, groups: np.ndarray) -> np.ndarray:
    """Give each predicted row its condition. Each group's control follows the conditions, and all else is -1."""
    places = design.conditions.places() | {((), g): len(design.conditions) + g for g in range(design.n_groups)}
    targets = [design.perturbations.naming.targets(label) for label in labels.names]
    table = np.full((len(targets) + 1, design.n_groups + 1), -1)
    table[:-1, :-1] = np.reshape(
        [places.get((t, g), -1) for t in targets for g in range(design.n_groups)], (-1, design.n_groups)
    )
    return table[labels.codes, groups]


def _check_match(design: Design, labels: Labels, n_matched: int, matched: Predictions) -> None:
    if not n_matched:
        raise ValueError(
            f"None of the predictions ({listing(labels.names)}) is for a condition of the data "
            f"({design.listing(np.arange(len(design.conditions)))}). Use the data's labels."
        )
    known = {(), *design.conditions.targets}
    if unknown := [label for label in labels.names if design.perturbations.naming.targets(label) not in known]:
        matched.notes["unknown"] = f"The predictions for {listing(unknown)} were skipped: the data have no such label."


def _is_logged(matrix: Matrix, cells: Pseudobulks, declared: Values | None) -> bool:
    """Check the scale of predicted cells, which is that of the data unless it is `declared`."""
    sample = sparse.csr_array(sample_of(matrix))
    logged = cells.logged if declared is None else declared == "log"
    # A regression on log values may dip a little below zero.
    dips = logged and -sample.data[sample.data < 0].sum() < 0.1 * sample.data[sample.data > 0].sum()
    scale = scale_of(abs(sample) if dips else sample)
    if scale == "log" and not logged and (declared is not None or _are_means(sample, cells)):
        return False
    if scale == "signed" or (scale == "log") != logged:
        raise ValueError(
            f"{matrix.where} holds {DESCRIPTIONS[scale]}, but {DESCRIPTIONS['log' if logged else 'counts']} are "
            "expected. Put the predicted cells on the scale of the data, or state theirs with prediction_values="
            "'counts' or 'log'. Pass predicted shifts as a DataFrame."
        )
    if logged and declared is None and _are_means(sample, cells):
        raise ValueError(
            f"The data are log-normalised, but {matrix.where} looks like expected counts. State its scale with "
            "prediction_values='counts' or 'log'."
        )
    return logged


def _are_means(sample: sparse.csr_array, cells: Pseudobulks) -> bool:
    """Tell small expected counts from log values: they have next to no zeros, and fit the real profile as they are."""
    if sample.count_nonzero() < 0.9 * np.prod(sample.shape):
        return False
    real = cells.pooled(np.arange(len(cells.rates)))
    plain, undone = (
        np.abs(x / x.sum() - real / real.sum()).sum() for x in (sample.sum(axis=0), unlogged(sample).sum(axis=0))
    )
    return bool(plain < undone)
