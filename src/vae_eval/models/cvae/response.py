"""Fit the CVAE's response layer to the summed counts of the training perturbations.

It is fitted in closed form, before the rest. Left to gradient descent, the latent absorbs much of each response,
and the decoder then predicts too small a shift.
"""

import numpy as np
import torch

from vae_eval.kernels.group_sums import PROFILE_TOTAL, GroupSums
from vae_eval.models.cvae.network import N_PROGRAMMES, Response

_PENALTIES = np.logspace(-4, 3, 15)
_PAIR_WEIGHT = 1e-3
_NOISE_CUT = 4.0  # variances: what lies within two standard errors is dropped


def fit_response(response: Response, sums: GroupSums, targets: np.ndarray) -> None:
    """Set the layer's weights. Row i of `targets` describes group i of `sums`, and the control comes first."""
    rates = sums.rates()
    totals = sums.cells[:, 1:2]
    one_count = PROFILE_TOTAL / np.minimum(totals, totals[0])
    changes = np.log((rates + one_count) / (rates[0] + one_count))[1:]
    noise = (np.maximum(sums.variances(), one_count * rates[0]) / (rates + one_count) ** 2)[1:]
    # Weigh genes as log1p profiles do, which damp the lowly expressed ones.
    weights = (rates.mean(axis=0) + 0.01) / (rates.mean(axis=0) + 1)
    changes = changes * weights
    noise = noise * weights**2
    targets = targets[1:]

    members = np.zeros((len(targets), len(response.offsets)))
    np.put_along_axis(members, targets, 1, axis=1)
    members = members[:, 1:]
    is_combination = (targets > 0).sum(axis=1) > 1
    effects, effect_noise = _single_effects(members, is_combination, changes, noise)
    effects, programmes = _denoised(effects, effect_noise)

    embeddings = response.embeddings[1 : len(response.offsets)].double().numpy()
    slopes = _ridge(embeddings[:, 1:] - embeddings[:, 1:].mean(axis=0), effects - effects.mean(axis=0))
    from_embedding = np.vstack([effects.mean(axis=0) - embeddings[:, 1:].mean(axis=0) @ slopes, slopes])
    response.embedding_effects[:] = torch.from_numpy(from_embedding / weights)
    response.offsets[1:] = torch.from_numpy((effects - embeddings @ from_embedding) / weights)
    response.programmes[:, : programmes.shape[1]] = torch.from_numpy(programmes * weights[:, None])

    if is_combination.any():
        summed, pairs = (term.double().numpy() for term in response.terms(torch.from_numpy(targets[is_combination])))
        summed = summed * weights
        observed = changes[is_combination]
        scale = (summed * observed).sum() / max((summed**2).sum(), 1e-12)
        response.pair_scale.fill_(scale)
        response.pair_effects[:] = torch.from_numpy(_ridge(pairs, observed - scale * summed) / weights)


def _single_effects(
    members: np.ndarray, is_combination: np.ndarray, changes: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate each target's effect and its variance: from its single, or failing that from its combinations."""
    weighted = members.T * np.where(is_combination, _PAIR_WEIGHT, 1)
    solver = np.linalg.solve(weighted @ members + _PAIR_WEIGHT / 10 * np.eye(members.shape[1]), weighted)
    return solver @ changes, solver**2 @ noise


def _denoised(effects: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shrink singular values below the Marchenko–Pastur edge to zero, and threshold the residuals.

    Also returns the leading components, genes × programmes, scaled so that the first one's scores are near 1.
    """
    tiny = 1e-12
    by_gene = np.sqrt(noise.mean(axis=0) + tiny)
    by_target = np.sqrt((noise / by_gene**2).mean(axis=1, keepdims=True) + tiny)
    left, singular, right = np.linalg.svd(effects / by_gene / by_target, full_matrices=False)
    edge = np.sqrt(effects.shape[0]) + np.sqrt(effects.shape[1])
    shrunk = np.sqrt(np.maximum(singular**2 - edge**2, 0))
    shared = (left * shrunk) @ right * by_gene * by_target
    rest = effects - shared
    effects = shared + rest * np.maximum(1 - _NOISE_CUT * noise / (rest**2 + tiny), 0)
    _, singular, right = np.linalg.svd(effects, full_matrices=False)
    return effects, right[:N_PROGRAMMES].T * np.sqrt(len(effects)) / max(singular[0], 1e-3)


def _ridge(features: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Regress `values` on `features`, choosing the penalty by leave-one-out error."""
    left, singular, right = np.linalg.svd(features, full_matrices=False)
    if len(features) < 3 or not singular.any():
        return np.zeros((features.shape[1], values.shape[1]))
    projected = left.T @ values
    squares = singular**2
    outside = values - left @ projected

    def error(penalty: float) -> float:
        shrinkage = penalty / (squares + penalty)
        residuals = outside + (left * shrinkage) @ projected
        return ((residuals**2).sum(axis=1) / np.maximum(1 - left**2 @ (1 - shrinkage) - 1 / len(left), 1e-3) ** 2).sum()

    penalty = min(_PENALTIES * squares.mean(), key=error)
    return (right.T * (singular / (squares + penalty))) @ projected
