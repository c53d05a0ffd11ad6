"""Labels by the vote of reference cells, and how well a confidence is calibrated."""

import numpy as np
import pandas as pd
from scipy import sparse

from vae_eval.metrics.mapping.matching import Match
from vae_eval.metrics.mapping.novelty import DOUBT, Novelty

CONFIDENT = 0.9

_VOTERS = 15
_BINS = 10


def transfer(found: Novelty, labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each query cell's label and its confidence. Reference cells vote with `weights`.

    The neighbours in the embedding choose the label. The confidence is its share of their votes, averaged with its
    share among the neighbours in expression, and falls to 0 as the novelty passes 1.
    """
    votes = [_votes(match, labels, weights) for match in (found.embedded, found.expressed) if match is not None]
    chosen = votes[0].argmax(axis=1)
    support = np.mean([shares[np.arange(len(chosen)), chosen] for shares in votes], axis=0)
    return chosen, np.minimum(support, 1) * np.clip((1 + DOUBT - found.score) / (2 * DOUBT), 0, 1)


def _votes(match: Match, labels: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
    voters = match.neighbors.indices[:, :_VOTERS]
    shares = weights[voters] / weights[voters].sum(axis=1, keepdims=True)
    cells = np.repeat(np.arange(len(voters)), voters.shape[1])
    return sparse.csr_array((shares.ravel(), (cells, labels[voters].ravel())), (len(voters), labels.max() + 1))


def reliability(confidence: np.ndarray, right: np.ndarray) -> pd.DataFrame:
    """Tabulate `n_cells`, mean `confidence` and `accuracy` in those of ten equal bins of confidence that hold cells."""
    cells = pd.DataFrame({"confidence": confidence, "accuracy": right}, dtype=float)
    bins = cells.groupby(np.minimum(confidence * _BINS, _BINS - 1).astype(int))
    return bins.mean().assign(n_cells=bins.size()).reset_index(drop=True)


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    """Return the expected calibration error: the mean gap between a bin's confidence and its accuracy."""
    bins = reliability(confidence, right)
    return float(np.average((bins["confidence"] - bins["accuracy"]).abs(), weights=bins["n_cells"]))
