"""Check the scale of the real and of the predicted values, and choose the one on which they are compared."""

import math
from dataclasses import replace
from numbers import Real
from typing import Literal

import anndata
import numpy as np
from scipy import sparse

from vae_eval._on_disk import Data, loaded
from vae_eval.data.scale import DESCRIPTIONS, Scale, log_normalise, scale_of
from vae_eval.data.storage.matrix import Matrix
from vae_eval.kernels.group_sums import PROFILE_TOTAL
from vae_eval.metrics.perturbation.pseudobulks import Cells, Scaling
from vae_eval.metrics.perturbation.summing import unlogged

Values = Literal["counts", "log", "shifts"]

_SAMPLE_CELLS = 200
_CENTRED = 0.1  # values whose sum is below this share of their absolute sum are shifts or scaled
_LEVEL_RATIO = 2.0
_OTHER_TOTAL = 1.1

_REMEDIES: dict[Scale, str] = {
    "counts": "Pass values='counts'.",
    "estimates": "Pass values='counts'.",
    "normalised": "Pass values='counts'.",
    "log": "Name a layer of counts with layer=, or pass values='log' if they are log1p of normalised counts.",
    "signed": "Name a layer of counts with layer=, or pass values='shifts' if each row is one perturbation's shift.",
}


def data_scaling(data: Data, matrix: Matrix, values: Values) -> Scaling:
    """Check that the real values are what `values` says, and judge them on that scale."""
    scale = scale_of(_sample(matrix))
    if scale == "signed" or (scale == "log") != (values == "log"):
        raise ValueError(f"values={values!r}, but {matrix.where} holds {DESCRIPTIONS[scale]}. {_REMEDIES[scale]}")
    return Scaling(True, True, _base(data, math.e)) if values == "log" else Scaling()


def on_predicted_scale(
    real: Cells, predictions: anndata.AnnData, matrix: Matrix, declared: Values | None, target_sum: float | None
) -> tuple[Cells, Scaling]:
    """Return the real cells, set to be judged on the scale of the predicted `matrix`, and the scaling of that.

    Counts of both sides are normalised over the genes that they share.
    """
    shared = Cells(real.matrix.select(np.arange(real.matrix.shape[1])[real.columns]), real.scaling, slice(None))
    sample = _sample(matrix)
    if not _holds_logs(sample, matrix.where, shared, declared):
        return replace(shared, scaling=replace(real.scaling, mean_of_logs=False)), Scaling()
    scaling = Scaling(True, True, _base(predictions, real.scaling.base))
    sample = scaling.summand(sample)
    totals = unlogged(sample).sum(axis=1)
    # Identical rows have one total too, but that of a mean of logs is not the one that the cells were scaled to.
    normalised = totals.std() < 1e-3 * totals.mean() < totals.max() and np.ptp(sample.sum(axis=1)) > 1e-3
    if real.scaling.stored_log:
        if normalised:
            _refuse_another_total(shared, float(np.median(totals)))
        return shared, scaling
    if target_sum is None and normalised:
        return replace(shared, scaling=Scaling(False, True, target_sum=float(np.median(totals)))), scaling
    real = replace(real, scaling=Scaling(False, True, target_sum=target_sum or PROFILE_TOTAL))
    level = sample.sum() / sample.shape[0] / real.read_log(_spaced(real.matrix)).sum(axis=1).mean()
    if target_sum is None and not 1 / _LEVEL_RATIO < level < _LEVEL_RATIO:
        raise ValueError(
            f"The predicted log values are {level:.2f} times as large as those of the real counts scaled to "
            f"{PROFILE_TOTAL:,.0f}. Pass the total that the model's data were scaled to as target_sum=, or pass those "
            "log-normalised data with values='log'."
        )
    return real, scaling


def _refuse_another_total(real: Cells, total: float) -> None:
    """Refuse predicted cells that were all scaled to a `total` that the log-normalised real cells do not have."""
    totals = unlogged(real.scaling.summand(_sample(real.matrix))).sum(axis=1)
    if not totals.min() / _OTHER_TOTAL <= total <= totals.max() * _OTHER_TOTAL:
        raise ValueError(
            f"The predicted cells were scaled to {total:,.0f} counts before the logarithm, but the real ones hold "
            f"about {np.median(totals):,.0f} in the same genes. Normalise both alike, or pass the predicted counts "
            "with prediction_values='counts'."
        )


def _holds_logs(sample: sparse.csr_array, where: str, real: Cells, declared: Values | None) -> bool:
    """Check the scale of predicted cells, which is that of the data unless it is `declared`."""
    logged = real.scaling.stored_log if declared is None else declared == "log"
    # A regression on log values may go below zero.
    scale = scale_of(abs(sample) if logged and sample.sum() > _CENTRED * abs(sample).sum() else sample)
    if scale == "log" and not logged and (declared is not None or _count_fit(sample, real) < 1):
        return False
    if scale == "signed" or (scale == "log") != logged:
        raise ValueError(
            f"{where} holds {DESCRIPTIONS[scale]}, but {DESCRIPTIONS['log' if logged else 'counts']} are expected. "
            "Put the predicted cells on the scale of the data, or state theirs with prediction_values='counts', 'log' "
            "or 'shifts'."
        )
    if logged and declared is None and _count_fit(sample, real) < 0.5:
        raise ValueError(
            f"The data are log-normalised, but {where} looks like expected counts. State its scale with "
            "prediction_values='counts' or 'log'."
        )
    return logged


def _count_fit(sample: sparse.csr_array, real: Cells) -> float:
    """Tell small expected counts from log values: how far they are from the real counts, over the same for the logs.

    Values with many zeros, or with negative ones, are not expected counts.
    """
    if sample.count_nonzero() < 0.5 * np.prod(sample.shape) or sample.min() < 0:
        return math.inf
    block = _sample(real.matrix)
    counts = replace(real.scaling, mean_of_logs=False).summand(block)
    logs = block if real.scaling.stored_log else log_normalise(block, PROFILE_TOTAL)
    predicted, *candidates = (side.sum(axis=0) / side.sum() for side in (sample, counts, logs))
    from_counts, from_logs = (np.abs(predicted - candidate).sum() for candidate in candidates)
    return from_counts / max(from_logs, 1e-12)


def _base(data: Data, default: float) -> float:
    """Return the base of the logarithm, as scanpy's log1p records it."""
    record = loaded(data.uns.get("log1p"))
    if not isinstance(record, dict):
        return default
    base = math.e if record.get("base") is None else np.asarray(record["base"]).item()
    if not isinstance(base, Real) or not 1 < float(base) < math.inf:
        raise ValueError(f"uns['log1p']['base'] is {base!r}, which is no base of a logarithm. Correct or delete it.")
    return float(base)


def _spaced(matrix: Matrix) -> np.ndarray:
    return np.unique(np.linspace(0, matrix.shape[0] - 1, _SAMPLE_CELLS).astype(int))


def _sample(matrix: Matrix) -> sparse.csr_array:
    """Read some evenly spaced rows, which must be finite."""
    block = sparse.csr_array(matrix.read(_spaced(matrix)))
    if not np.isfinite(block.data).all():
        raise ValueError(f"{matrix.where} has NaN or infinite values. Remove those cells or restore their values.")
    return block
