"""Ask whether real cells scatter around the decoder's mean as much as the decoder says."""

from functools import partial

import numpy as np

from vae_eval.evaluate.intrinsic.likelihood import FEWEST_CELLS
from vae_eval.evaluate.setup.holdout.claimed import Holdout
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.metrics.stats import intervals
from vae_eval.models import passes
from vae_eval.models.runtime.tensors import array
from vae_eval.results import Estimate, Result

ALL_SCORES = ("dispersion", "dispersion_train", "explained", "explained_train")

_GENES = 100
_RESAMPLES = 200


def sample_cells(setup: Setup, holdout: Holdout, usable: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sample and prefetch held-out and training cells for the dispersion check."""
    test, train = (
        setup.shuffled(np.flatnonzero(usable & cells), stream, setup.preset.dispersion_cells)
        for cells, stream in (
            (holdout.test, Stream.DISPERSION),
            (holdout.train, Stream.TRAINING_DISPERSION),
        )
    )
    setup.inputs.prefetch(test, train)
    return test, train


def record_dispersion(setup: Setup, result: Result, name: str, samples: tuple[np.ndarray, ...], no_test: str) -> None:
    """Record one modality's scores on the cells from `sample_cells`. `no_test` says why none might be held out."""

    def measure(rows: np.ndarray) -> tuple[Estimate | float, float]:
        return _dispersion(setup, name, rows) if len(rows) >= FEWEST_CELLS else (np.nan, np.nan)

    measured = setup.inputs.side_by_side(*(partial(measure, rows) for rows in samples))
    reasons = no_test, "No training cells are here."
    for suffix, (ratio, explained), reason in zip(("", "_train"), measured, reasons, strict=True):
        result.record(f"explained{suffix}", explained, or_else=reason)
        result.record(f"dispersion{suffix}", ratio, or_else=reason)


def _dispersion(setup: Setup, name: str, rows: np.ndarray) -> tuple[Estimate, float]:
    """Return the squared error of real values around the decoder's mean, over that of values drawn from it.

    It is ideally 1. Counts go by their square roots, and the ratio is the median over the most expressed genes.
    Continuous values are pooled over all features, since a squared-error model has one variance for them all.
    Also returns the share of those genes' squared error around a constant profile that the decoder's mean removes,
    which says whether the means are good whatever the noise.
    """
    inputs = setup.inputs
    continuous = inputs.kinds[name] == "continuous"
    on_scale = np.asarray if continuous else np.sqrt
    features = inputs.without_gaps[name][1]
    block = inputs.read_without_gaps(name, rows)
    genes = np.argsort(-np.asarray(abs(block).sum(axis=0)).ravel(), kind="stable")[: None if continuous else _GENES]
    profile = np.asarray(block[:, genes].mean(axis=0)).ravel()
    mean_depth = block.sum() / len(rows)
    genes = np.arange(inputs.matrices[name].shape[1])[features][genes]
    errors = []

    def keep(draw: passes.Draw) -> None:
        real = draw.real[:, genes] > 0 if inputs.kinds[name] == "binary" else draw.real[:, genes]
        depth = draw.real[:, features].sum(axis=1, keepdims=True) / mean_depth if inputs.kinds[name] == "counts" else 1
        drawn, mean = draw.likelihood.sample(draw.rng, genes), array(draw.likelihood.mean)[:, genes]
        constant = np.broadcast_to(profile * depth, real.shape)
        squares = np.square(on_scale([real, drawn, real]) - on_scale([mean, mean, constant]))
        errors.append(squares.sum(axis=2, keepdims=True) if continuous else squares)

    passes.generate(inputs, name, rows, setup.rng(Stream.DISPERSION), keep, from_prior=False)
    weights = setup.rng(Stream.DISPERSION_BOOTSTRAP).poisson(size=(_RESAMPLES + 1, len(rows))).astype(np.float32)
    weights[0] = 1
    real, drawn, plain = weights @ np.concatenate(errors, axis=1)
    ratios = np.median(real / np.maximum(drawn, 1e-20), axis=1)
    return intervals.of_draws(ratios[0], ratios[1:]), float(1 - real[0].sum() / max(plain[0].sum(), 1e-20))
