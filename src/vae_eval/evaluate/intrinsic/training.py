"""Gate 0's measurements: whether the model runs on the data, and the shape of its training curves."""

import numpy as np

from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.metrics.intrinsic import curves
from vae_eval.models import passes
from vae_eval.models.interface import NotFiniteError, Training
from vae_eval.results import Result
from vae_eval.results.scores import TRAINING

_SAMPLE = 64

_NO_VALIDATION = (
    "No validation curve was recorded. To get one in scvi-tools, train with check_val_every_n_epoch=1; "
    "for a wrapped model, add 'validation_loss' to its history."
)
# Score: the curves that it can use in order of preference, its measure, and the fewest epochs that it needs.
_MEASURES = {
    "loss_fall": (("loss",), curves.fall, 2),
    "reconstruction_fall": (("reconstruction",), curves.fall, 2),
    "late_slope": (("loss", "reconstruction"), curves.late_slope, 5),
    "kl_of_peak": (("kl",), curves.share_of_peak, 2),
    "kl_change": (("kl",), curves.late_change, 5),
    "validation_rebound": (("validation_loss", "validation_reconstruction"), curves.rebound, 3),
}


def training(setup: Setup) -> Result:
    """Check the data against the model, run a few cells through it, and measure its history."""
    inputs = setup.inputs
    result = Result("training")
    result.params["matched"] = [
        {"where": matrix.where, "features": matrix.shape[1], "kind": inputs.kinds[name], "scale": inputs.scale(name)}
        for name, matrix in inputs.matrices.items()
    ]
    rows = setup.sample(
        np.flatnonzero(inputs.measured & ~setup.holdout.ood), _SAMPLE, Stream.TRIAL_CELLS, "trial cells"
    )
    inputs.prefetch(rows)
    result.params["trial_cells"] = len(rows)
    try:
        latent = passes.latent_use(inputs, rows, setup.rng(Stream.TRIAL))
        finite = np.isfinite(latent.means).all(axis=1)
        if finite.all() and "likelihood" not in inputs.model.limits:
            finite = np.isfinite(passes.cell_scores(inputs, rows, 1, setup.rng(Stream.TRIAL)).iwae)
        if "prior" not in inputs.model.limits:
            result.record("kl", latent.kl.mean(), or_else="The model's KL is not finite.")
    except NotFiniteError:
        finite = np.zeros(len(rows), bool)
    result.record("finite_share", finite.mean())

    _record_history(result, inputs.model.training)
    result.show(TRAINING)
    return result


def _record_history(result: Result, training: Training) -> None:
    history = training.history
    if history is None:
        result.undefined(
            _MEASURES, "The model has no training history. For a wrapped model, pass history= to ve.models.wrap."
        )
        return
    result.tables["history"] = history
    logged = np.isfinite(history.drop(columns="kl_weight", errors="ignore").to_numpy())
    if logged.size and not logged[-1].any():
        result.undefined(
            _MEASURES,
            "The history ends in NaN or infinite values, so its shape cannot be judged. "
            "If training diverged, train again with a lower learning rate.",
        )
        return
    for score, (sources, measure, fewest) in _MEASURES.items():
        source = next((name for name in sources if name in history), None)
        curve = (
            np.empty(0) if source is None else history[source].replace([np.inf, -np.inf], np.nan).dropna().to_numpy()
        )
        if source is None:
            missing = _NO_VALIDATION if measure is curves.rebound else f"The history has no {sources[0]!r} curve."
            result.undefined([score], missing)
        elif len(curve) < fewest:
            result.undefined(
                [score], f"The history is too short to judge its shape: {len(curve)} epoch{'s' * (len(curve) != 1)}."
            )
        elif measure is curves.fall and training.continued:
            result.undefined([score], "Training went on from a trained model, so its curves need not fall.")
        else:
            result.record(score, measure(curve))
