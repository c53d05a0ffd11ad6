"""Fit the null model, which has no latent, to the training cells, and score cells under it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Bernoulli, Normal

from vae_eval.data.labels import MAX_LEVELS
from vae_eval.metrics.intrinsic import independent
from vae_eval.models.inputs import Inputs
from vae_eval.models.interface import Batch
from vae_eval.models.likelihood import Counts, General, Likelihood
from vae_eval.models.passes import CellScores, batch_size

Decoder = Callable[[Tensor, Tensor], Likelihood]

# Batches with fewer training cells than this, on average, may fit worse than no batches at all.
_AMPLE_CELLS = 100
_FEWEST_CELLS = 4
_TRIAL_CELLS = 500


class NullModel:
    """Independent features: negative binomial or Bernoulli scaled by a cell's depth, or normal."""

    def __init__(self, inputs: Inputs, rows: np.ndarray, batch_key: str | None) -> None:
        # Also by panel, or the zeros of unmeasured features would cost the null what they do not cost the model.
        self._keys = list(dict.fromkeys(filter(None, (batch_key, *inputs.panel_keys))))
        self._seen, codes = np.unique(self._batches(inputs, rows), return_inverse=True)
        self._decoders = {}
        self._variances: dict[str, float] = {}
        for name in inputs.matrices:
            present = inputs.present(name)[rows]
            if present.any():
                self._decoders[name] = self._fit(inputs, name, rows[present], codes[present])

    def nll(self, inputs: Inputs, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Score cells by modality; NaN where a modality was absent from all the cells of the fit."""
        return {name: losses[0] for name, losses in self._losses(inputs, rows).items()}

    def compare(
        self, inputs: Inputs, rows: np.ndarray, scores: CellScores
    ) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Return by modality the null's NLL of these cells, and the model's gain over it in nats.

        A density of continuous values can be raised at will by narrowing it on the zeros, with no latent at all. So
        there the gain is that of the model's means, with the same normal noise in every feature on both sides.
        """
        nll, gain = {}, {}
        for name, (nll[name], squared_error) in self._losses(inputs, rows).items():
            if name in self._variances:
                gain[name] = (squared_error - scores.squared_error[name]) / (2 * self._variances[name])
            else:
                gain[name] = nll[name] - scores.nll[name]
        return nll, gain

    def _losses(self, inputs: Inputs, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return each modality's NLL and, for continuous values, squared error, as 2 × cells."""
        losses = {name: np.full((2, len(rows)), np.nan) for name in inputs.matrices}
        size = batch_size(inputs)

        def score(number: int, batch: Batch) -> None:
            span = slice(number * size, (number + 1) * size)
            raw = self._batches(inputs, rows[span])
            # A batch without training cells takes the last row, which is the fit to all cells.
            codes = np.where(np.isin(raw, self._seen), np.searchsorted(self._seen, raw), len(self._seen))
            for name, decoder in self._decoders.items():
                values = batch.values[name].cpu().float()
                likelihood = decoder(values, torch.from_numpy(codes))
                losses[name][0, span] = -likelihood.log_prob(values)[:, 0].numpy()
                if name in self._variances:
                    losses[name][1, span] = (values - likelihood.mean).square().sum(dim=1).numpy()

        inputs.map_batches(score, rows, size)
        return losses

    def _batches(self, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
        """Combine the covariates' codes into a number per cell that means the same in any data."""
        combined = np.zeros(len(rows), np.int64)
        for key in self._keys:
            combined = combined * (MAX_LEVELS + 1) + inputs.covariates[key][rows]
        return combined

    def _fit(self, inputs: Inputs, name: str, rows: np.ndarray, codes: np.ndarray) -> Decoder:
        values, n_batches = inputs.read(name, rows), len(self._seen) + 1
        if inputs.kinds[name] == "counts":
            shares, theta = map(_tensor, independent.fit_negative_binomial(values, codes, n_batches))
            logits = shares.log()
            return lambda x, b: Counts(
                logits[b].add_(x.sum(1, keepdim=True).clamp(min=1e-6).log()), theta=theta, theta_rows=b
            )
        if inputs.kinds[name] == "continuous":
            means, spreads = map(_tensor, independent.fit_normal(values, codes, n_batches))
            self._variances[name] = float(spreads[codes].square().mean())
            return lambda x, b: General(Normal(means[b], spreads[b]))
        depths = inputs.stats[name].detected[rows] + 1.0
        rates = _tensor(independent.fit_bernoulli((values > 0).astype(np.float32), codes, n_batches, depths))
        return lambda x, b: General(Bernoulli(-torch.expm1(-rates[b] * ((x > 0).sum(1, keepdim=True) + 1))))


def fit_null_model(inputs: Inputs, rows: np.ndarray) -> NullModel:
    """Fit to these cells, which are in random order, per batch where the model sees batches.

    A weak reference would flatter the model. So where it is unclear which covariate is the batch, or the batches
    are small, each choice and that of no batches is tried on cells set aside, and the best is kept.
    """
    coded = [key for key, values in inputs.covariates.items() if values.ndim == 1 and values.dtype.kind == "i"]
    keys = [inputs.model.batch_key] if inputs.model.batch_key in coded else coded
    sizes = {key: len(rows) / len(np.unique(inputs.covariates[key][rows])) for key in keys}
    options: list[str | None] = [key for key, size in sizes.items() if size >= _FEWEST_CELLS]
    if not options or min(sizes.values()) < _AMPLE_CELLS:
        options.append(None)
    aside, rest = np.split(rows, [min(_TRIAL_CELLS, len(rows) // 5)])

    def trial(key: str | None) -> float:
        scores = NullModel(inputs, rest, key).nll(inputs, aside)
        return sum(np.nansum(nll[inputs.present(name)[aside]]) for name, nll in scores.items())

    return NullModel(inputs, rows, options[0] if len(options) == 1 else min(options, key=trial))


def _tensor(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values).float()
