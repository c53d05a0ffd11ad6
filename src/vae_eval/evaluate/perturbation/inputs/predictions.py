"""Predicted shifts, from a table of shifts or from predicted cells."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import anndata
import numpy as np
import pandas as pd

from vae_eval.data.labels import MAX_LEVELS, encode
from vae_eval.data.names import listing, name_hashes, obs_column, positions, random_order
from vae_eval.data.perturbations import MOST_CONDITIONS
from vae_eval.data.storage.matrix import Block, Matrix, dense
from vae_eval.evaluate.perturbation.inputs.scales import Values
from vae_eval.evaluate.perturbation.inputs.screen import CellOrder, Screen
from vae_eval.evaluate.setup.conditions import Design, PredictedLabels, ScreenKeys
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.kernels.group_sums import PROFILE_TOTAL
from vae_eval.metrics.perturbation.pseudobulks import Cells, Pseudobulks
from vae_eval.metrics.perturbation.shifts import shift_pearson, squares

type Given = anndata.AnnData | pd.DataFrame
# Given conditions and a number of cells for each, returns log-normalised cells and how many each condition has.
CellSampler = Callable[[np.ndarray, int], tuple[Block, np.ndarray]]

MISSING = "no prediction"

_FEWEST_GENES = 2
_LIKE_A_PROFILE = 0.6  # the correlation with the controls' profile, which a strong response lowers
_BIASED = 1.25  # predicted controls whose squared distance from the real ones is this many times its noise
_NO_SPREAD = 1e-4  # of the real controls' variance per cell


@dataclass(frozen=True)
class Predictions:
    """A predicted shift for each condition of the screen, or else the reason why there is none.

    Attributes
    ----------
    origins
        By group, the profile that the shifts start from, if it is not that of the real controls.
    bulks, order
        The predicted cells, laid out as those of the screen.
    has_spread, own_controls
        By condition: whether its cells differ from each other, and whether its shift starts from predicted controls.
    decoded
        Whether the shifts are a decoder's means, which hold no sampling noise.
    """

    shifts: np.ndarray
    skip_reasons: np.ndarray
    has_spread: np.ndarray
    own_controls: np.ndarray
    origins: np.ndarray | None = None
    bulks: Pseudobulks | None = None
    order: CellOrder | None = None
    sample_cells: CellSampler | None = None
    decoded: bool = False
    notes: dict[str, str] = field(default_factory=dict)

    @classmethod
    def blank(cls, screen: Screen) -> Predictions:
        """Start with nothing predicted."""
        n = len(screen.true)
        return cls(np.zeros_like(screen.true), np.full(n, MISSING, object), np.zeros(n, bool), np.ones(n, bool))


def tidy(predictions: Given, keys: ScreenKeys, values: Values, declared: Values | None) -> Given:
    """Return shifts as a table that is indexed by `keys`, and expression as an AnnData."""
    wanted = [key for key in dict.fromkeys((keys.perturbation_key, keys.groupby, _fold_key(keys))) if key]
    if isinstance(predictions, anndata.AnnData):
        if "shifts" not in (values, declared):
            return predictions
        wanted = [key for key in wanted if key in predictions.obs or key != _fold_key(keys)]
        index = pd.MultiIndex.from_arrays([obs_column(predictions, key, "predictions.obs") for key in wanted])
        matrix = Matrix.of(predictions, owner="predictions")
        return pd.DataFrame(dense(matrix.read(np.arange(predictions.n_obs))), index, predictions.var_names)

    table = predictions
    if table.index.nlevels == 1 and all(isinstance(label, tuple) for label in table.index):  # from a list of pairs
        table = table.set_axis(pd.MultiIndex.from_tuples(list(table.index)))
    labels = table.index.to_frame(index=False)
    columns = {key: table[key].to_numpy() for key in wanted if key in table.columns}
    columns |= {key: labels.pop(key).to_numpy() for key in wanted if key in labels.columns}
    if keys.perturbation_key not in table.columns:  # else the index only numbers or names the rows
        unnamed = [key for key in (keys.perturbation_key, keys.groupby) if key and key not in columns]
        if labels.shape[1] > len(unnamed):
            raise ValueError("Index predictions by perturbation or, with groupby, by (perturbation, group).")
        columns |= {key: level.to_numpy() for key, (_, level) in zip(unnamed, labels.items(), strict=False)}
    obs = pd.DataFrame({key: columns[key] for key in wanted if key in columns})
    table = table.drop(columns=table.columns.intersection(wanted)) if table.columns.isin(wanted).any() else table
    if not all(map(pd.api.types.is_numeric_dtype, table.dtypes.unique())):
        texts = table.columns[[not pd.api.types.is_numeric_dtype(dtype) for dtype in table.dtypes]]
        raise ValueError(
            f"predictions must hold a number for each gene, but has text in {listing(texts)}. Drop such columns, or "
            "name them as perturbation_key= or groupby=."
        )
    if declared in (None, "shifts"):
        return table.set_axis(pd.MultiIndex.from_frame(obs))
    var = pd.DataFrame(index=table.columns.astype(str))
    return anndata.AnnData(table.to_numpy(np.float32, na_value=np.nan), obs.set_axis(obs.index.astype(str)), var)


def genes_of(predictions: Given) -> pd.Index:
    """Return the names of the predicted genes."""
    return predictions.columns.astype(str) if isinstance(predictions, pd.DataFrame) else predictions.var_names


def refuse_transposed(table: pd.DataFrame, genes: pd.Index, labels: np.ndarray) -> None:
    """Refuse genes × perturbations. Targets are genes too, so such a table would match in part."""
    rows, columns = table.index.get_level_values(0), genes_of(table)
    if rows.isin(genes).sum() > columns.isin(genes).sum() and columns.isin(labels).mean() > rows.isin(labels).mean():
        raise ValueError("predictions has the genes as its rows. Transpose it, to perturbations × genes.")


def common_genes(genes: pd.Index, predicted: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    """Find the genes that both sides have, among the data's and among the predicted ones.

    Names that R has made syntactic, such as MT.CO1 for MT-CO1, match where that is unambiguous.
    """
    if genes.equals(predicted):
        return np.arange(len(genes)), np.arange(len(genes))
    unmatched = genes[~genes.isin(predicted)], predicted[~predicted.isin(genes)]
    ours, theirs = (pd.Series(names, [_syntactic(name) for name in names], object) for names in unmatched)
    ours, theirs = (side[~side.index.duplicated(keep=False)] for side in (ours, theirs))
    both = ours.index.intersection(theirs.index)
    renamed = dict(zip(theirs[both], ours[both], strict=True))
    predicted = pd.Index([renamed.get(name, name) for name in predicted], object)
    shared = genes[genes.isin(predicted)]
    if len(shared) < _FEWEST_GENES:
        raise ValueError(
            f"The predictions' genes ({listing(predicted)}) are not the data's ({listing(genes)}). "
            "Predictions must have a column for each gene, under the same name."
        )
    in_data = positions(shared, genes, "genes", "adata.var_names")
    return in_data, positions(shared, predicted, "genes", "the predictions")


def read_labels(predictions: Given, design: Design, keys: ScreenKeys) -> PredictedLabels:
    """Match predicted rows to conditions. A table without groups is repeated, for one group after another."""
    if isinstance(predictions, pd.DataFrame):
        obs = predictions.index.to_frame(index=False)
        if keys.groupby is not None and keys.groupby not in obs:
            assert design.groups is not None
            obs = pd.concat([obs.assign(**{keys.groupby: name}) for name in design.groups.names])
        most = MOST_CONDITIONS
    else:
        wanted = [keys.perturbation_key, keys.groupby, *({_fold_key(keys)} & set(predictions.obs.columns))]
        obs = {key: obs_column(predictions, key, "predictions.obs") for key in wanted if key}
        most = MAX_LEVELS + len(design.perturbations.targets)
    labels = encode(obs[keys.perturbation_key], f"values of predictions.obs[{keys.perturbation_key!r}]", most=most)
    groups = np.zeros(len(labels.codes), int)
    if design.groups is not None:
        named = encode(obs[keys.groupby], "predictions' groups")
        groups = np.append(pd.Index(design.groups.names).get_indexer(named.names), -1)[named.codes]
    places = design.places(labels, groups)
    if not ((0 <= places) & (places < len(design.conditions))).any():
        raise ValueError(
            f"None of the predictions ({listing(labels.names)}) is for a condition of the data "
            f"({design.listing(np.arange(len(design.conditions)))}). Use the data's labels."
        )
    return PredictedLabels(labels, places, encode(obs[keys.folds], "folds") if _fold_key(keys) in obs else None)


def from_table(
    table: pd.DataFrame, genes: np.ndarray, labelled: PredictedLabels, screen: Screen, declared: bool
) -> Predictions:
    """Take shifts from these columns of a table, checked unless `declared`. A target's guides are averaged."""
    design = screen.design
    predicted = Predictions.blank(screen)
    values = table.to_numpy(np.float32, na_value=np.nan)
    if not np.array_equal(genes, np.arange(table.shape[1])):
        values = values[:, genes]
    matched = np.flatnonzero((0 <= labelled.places) & (labelled.places < len(design.conditions)))
    conditions, rows = labelled.places[matched], matched % len(table)
    if (broken := ~np.isfinite(values).all(axis=1)[rows]).any():
        raise ValueError(
            f"The predictions for {design.listing(conditions[broken])} hold NaN or infinite values. "
            "Drop those rows, or those genes."
        )
    if screen.bulks is not None and not declared:
        _refuse_profiles(values[rows].mean(axis=0), screen.control_profiles.mean(axis=0), values[rows].min() >= 0)
    sizes = np.bincount(conditions, minlength=len(screen.true))
    for condition, row in zip(conditions, rows, strict=True):
        predicted.shifts[condition] += values[row] / sizes[condition]
    again = np.flatnonzero(sizes[conditions] > 1)
    differing = again[~np.isclose(values[rows[again]], predicted.shifts[conditions[again]], atol=1e-6).all(axis=1)]
    if len(differing) and not design.perturbations.by_guide:
        raise ValueError(
            f"predictions has differing rows for {design.listing(np.unique(conditions[differing]))}, perhaps under "
            "different spellings. Keep one row for each perturbation, pass the column of cell types as groupby= or, "
            "if the rows are cells, state their scale with prediction_values='counts' or 'log'."
        )
    predicted.skip_reasons[conditions] = ""
    predicted.notes.update(_unknown_labels(design, labelled))
    return predicted


def from_cells(
    setup: Setup, cells: Cells, names: pd.Index, labelled: PredictedLabels, screen: Screen, held_out: np.ndarray
) -> Predictions:
    """Take shifts from predicted cells, or from one row for each condition.

    Predicted controls are subtracted where they reveal a bias of the decoder. If they are like the real ones,
    subtracting them would only add their noise, and the profiles are compared directly.
    """
    real = screen.bulks
    assert real is not None
    n = len(screen.true)
    groups = screen.design.conditions.groups
    bulks = Pseudobulks(cells, labelled.places, len(real.sizes))
    present = bulks.sizes > 0
    variance_per_cell = (real.total_noise * real.sizes)[n:]
    has_spread = bulks.total_noise * bulks.sizes > _NO_SPREAD * np.append(variance_per_cell[groups], variance_per_cell)
    controls = bulks.profiles(slice(n, None))
    biased = squares(controls - screen.control_profiles) > _BIASED * (real.total_noise + bulks.total_noise)[n:]
    own = present[n:] & (biased | ~has_spread[n:])
    origins = np.where(own[:, None], controls, screen.control_profiles)
    shifts = bulks.profiles(slice(n))
    for row in np.flatnonzero(present[:n]):
        shifts[row] -= origins[groups[row]]
    rows = np.flatnonzero(np.r_[held_out, own, False][labelled.places])  # only these are sampled or resampled
    order = CellOrder.of(rows[random_order(name_hashes(names[rows]), setup.rng(Stream.SCREEN_CELLS))], labelled.places)

    def sample_cells(rows: np.ndarray, size: int) -> tuple[Block, np.ndarray]:
        chosen = [order.of_group(row)[:size] for row in rows]
        return cells.read_log(np.concatenate(chosen)), np.array([len(part) for part in chosen])

    notes = _unknown_labels(screen.design, labelled)
    if own.any():
        others = "" if own[np.unique(groups[present[:n]])].all() else " where they differ from the real ones"
        notes["controls"] = f"Predicted shifts start from the predicted control cells{others}."
    else:
        why = "The predicted controls are like the real ones" if present[n:].any() else "No controls are predicted"
        notes["controls"] = f"{why}, so predicted and real profiles are compared directly."
    skip_reasons = np.where(present[:n], "", MISSING).astype(object)
    return Predictions(
        shifts, skip_reasons, has_spread[:n], own[groups], origins, bulks, order, sample_cells, notes=notes
    )


def _refuse_profiles(mean: np.ndarray, controls: np.ndarray, never_negative: bool) -> None:
    """Refuse a mean shift that resembles the controls' profile, and is never negative or closer to it than to zero."""
    as_counts = np.log1p(PROFILE_TOTAL * mean / max(mean.sum(), 1e-30)) if never_negative else mean
    alike = any(shift_pearson(controls, profile)[0] > _LIKE_A_PROFILE for profile in (mean, as_counts))
    if alike and (never_negative or 2 * mean @ controls > controls @ controls):
        raise ValueError(
            "predictions holds expression profiles, not shifts. Subtract the predicted control's profile, or state "
            "what the table holds with prediction_values='counts', 'log' or 'shifts'."
        )


def _unknown_labels(design: Design, labelled: PredictedLabels) -> dict[str, str]:
    known = {(), *design.conditions.targets}
    unknown = [label for label in labelled.labels.names if design.perturbations.naming.targets(label) not in known]
    note = f"The predictions for {listing(unknown)} were skipped: the data have no such label."
    return {"unknown": note} if unknown else {}


def _fold_key(keys: ScreenKeys) -> str | None:
    return keys.folds if isinstance(keys.folds, str) else None


def _syntactic(name: object) -> str:
    """Reduce a name to what is left of it by R's make.names, and by Seurat's swap of underscores for dashes."""
    return re.sub(r"^X(?=[\d.])", "", re.sub(r"[^0-9A-Za-z]", ".", str(name)))
