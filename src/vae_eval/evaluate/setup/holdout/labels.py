"""Which cells' labels a model may have seen in training."""

import numpy as np

from vae_eval.evaluate.setup.cache import Cache
from vae_eval.evaluate.setup.holdout.claimed import Holdout
from vae_eval.evaluate.setup.training_cells import in_model_data
from vae_eval.kernels.neighbors import nearest, nearest_others
from vae_eval.metrics.labels.agreement import nmi
from vae_eval.metrics.labels.circularity import strongest_association, training_advantage, votes

_ALIKE_LABELS = 0.25  # the NMI above which training on one column gives another away
_ALIKE_CLASS = 0.3  # the same, for the correlation between any one class of each
_VOTERS = 15
_FEWEST_CELLS = 20
_CLEAR = 2.5  # standard errors


def labels_seen_in_training(cache: Cache, key: str, holdout: Holdout) -> np.ndarray:
    """Mark the cells whose labels the model may have trained on, under this key or one that says much the same."""
    names, training = cache.data.obs_names, cache.inputs.model.training
    held_out = holdout.test & (holdout.evidence != "unknown")
    seen_in_any = np.zeros(len(names), bool)
    for column, cells in training.labelled.items():
        seen = ~held_out
        if cells is not None and training.data is None:  # a record by name, which says nothing of renamed cells
            seen = names.isin(cells) | (~held_out & (not names.isin(cells).any()))
        elif cells is not None and training.data is not None:
            stored = in_model_data(cache)
            listed = stored & names.isin(training.data.obs_names)
            new = held_out | (~stored & training.labels_complete & (training.continued or not holdout.began_trained))
            seen = names.isin(cells) | (~listed & ~new)
            if holdout.began_trained and not training.continued and column in cache.data.obs:  # in an unlogged run
                seen |= ~held_out & (cache.labels(column, cell_types=True).codes >= 0)
        if column != key and column in cache.data.obs:
            trained, asked = (cache.labels(name, cell_types=True).codes[seen] for name in (column, key))
            both = (trained >= 0) & (asked >= 0)
            trained, asked = trained[both], asked[both]
            if (
                both.any()
                and nmi(trained, asked) < _ALIKE_LABELS
                and strongest_association(trained, asked) < _ALIKE_CLASS
            ):
                continue
        seen_in_any |= seen
    return seen_in_any


def has_memorised(points: np.ndarray, labels: np.ndarray, held_out: np.ndarray, n_cells: int) -> bool:
    """Say whether labels are easier to read from the embedding for the other cells than for the `held_out` ones.

    Up to `n_cells` of each, which come in random order, are put to the vote of the nearest of the other cells.
    """
    voters, tested = np.flatnonzero(~held_out & (labels >= 0)), np.flatnonzero(held_out & (labels >= 0))[:n_cells]
    if min(len(voters), len(tested)) < _FEWEST_CELLS:
        return False
    trained = np.arange(min(len(voters), n_cells))
    neighbors = np.vstack(
        [
            nearest_others(points[voters], _VOTERS, trained).indices,
            nearest(points[voters], _VOTERS, points[tested]).indices,
        ]
    )
    rows = np.concatenate([voters[trained], tested])
    return training_advantage(labels[rows], votes(labels[voters][neighbors]), held_out[rows]) > _CLEAR
