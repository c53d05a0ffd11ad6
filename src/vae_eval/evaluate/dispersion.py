"""Ask whether real cells scatter around the decoder's mean as much as the decoder says."""

import numpy as np

from vae_eval.evaluate.context import Context
from vae_eval.metrics import intervals
from vae_eval.models import passes
from vae_eval.models.likelihood import array
from vae_eval.results import Estimate

_GENES = 100
_MOST_CELLS = 1_000
_RESAMPLES = 200


def scattered_cells(context: Context, rows: np.ndarray, purpose: str) -> np.ndarray:
    """Draw as many of these cells as `dispersion` needs."""
    return context.sample(rows, len(rows), purpose)[: min(_MOST_CELLS, context.preset.generated_cells)]


def dispersion(context: Context, name: str, rows: np.ndarray) -> tuple[Estimate, float]:
    """Return the squared error of real values around the decoder's mean, over that of values drawn from it.

    Counts go by their square roots. The ratio is the median over the most expressed genes, and ideally 1.
    Also returns the share of those genes' squared error around a constant profile that the decoder's mean removes,
    which says whether the means are good whatever the noise.
    """
    inputs = context.inputs
    on_scale = np.asarray if inputs.kinds[name] == "continuous" else np.sqrt
    block = inputs.read(name, rows)
    genes = np.argsort(-np.asarray(abs(block).sum(axis=0)).ravel(), kind="stable")[:_GENES]
    profile, mean_depth = np.asarray(block[:, genes].mean(axis=0)).ravel(), block.sum() / len(rows)
    errors = []

    def keep(draw: passes.Draw) -> None:
        real = draw.real[:, genes] > 0 if inputs.kinds[name] == "binary" else draw.real[:, genes]
        depth = draw.real.sum(axis=1, keepdims=True) / mean_depth if inputs.kinds[name] == "counts" else 1
        drawn, mean = draw.likelihood.sample(draw.rng, genes), array(draw.likelihood.mean)[:, genes]
        constant = np.broadcast_to(profile * depth, real.shape)
        errors.append(np.square(on_scale([real, drawn, real]) - on_scale([mean, mean, constant])))

    passes.generate(inputs, name, rows, context.rng("dispersion"), keep, from_prior=False)
    weights = context.rng("dispersion resamples").poisson(size=(_RESAMPLES + 1, len(rows))).astype(np.float32)
    weights[0] = 1
    real, drawn, plain = weights @ np.concatenate(errors, axis=1)
    ratios = np.median(real / np.maximum(drawn, 1e-20), axis=1)
    return intervals.of_draws(ratios[0], ratios[1:]), float(1 - real[0].sum() / max(plain[0].sum(), 1e-20))
