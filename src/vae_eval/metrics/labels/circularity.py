"""Signs that an embedding and its labels are not independent: it has memorised them, or they are its clusters."""

import numpy as np
from scipy import sparse

_BORDER = 0.75  # the largest share of one label among the neighbours of a cell on a border


def votes(neighbor_labels: np.ndarray) -> np.ndarray:
    """Return the commonest label in each row of neighbours."""
    rows = np.repeat(np.arange(len(neighbor_labels)), neighbor_labels.shape[1])
    return sparse.coo_array((np.ones(len(rows)), (rows, neighbor_labels.ravel()))).toarray().argmax(axis=1)


def training_advantage(labels: np.ndarray, predicted: np.ndarray, held_out: np.ndarray) -> float:
    """Return by how many standard errors training cells' labels are predicted better than held-out cells'.

    They are compared within each label, and the labels are weighted by their sizes or equally, whichever shows more.
    """
    right, size = predicted == labels, labels.max() + 1
    counts, hits = (
        np.array([np.bincount(labels[side], values[side], size) for side in (~held_out, held_out)])
        for values in (np.ones(len(labels)), right)
    )
    counts, hits = (table[:, counts.min(axis=0) > 0] for table in (counts, hits))
    if not counts.size:
        return 0.0
    rate = (hits.sum(axis=0) + 0.5) / (counts.sum(axis=0) + 1)
    differences, variances = np.subtract(*(hits / counts)), rate * (1 - rate) * (1 / counts).sum(axis=0)
    # Equal weights, but for labels with so few cells that their noise would drown the rest.
    weightings = (counts[1], np.minimum(counts[1], 10))
    return max(float(weights @ differences / np.sqrt(weights**2 @ variances)) for weights in weightings)


def border_agreement(graph: sparse.csr_array, labels: np.ndarray) -> np.ndarray:
    """Say of each cell on a border between labels whether it has the label that most of its edges' weight has.

    Where real cell types overlap, a third of such cells do not. In a clustering of the same graph nearly all do.
    """
    weights = (graph @ sparse.csr_array((np.ones(len(labels)), (np.arange(len(labels)), labels)))).toarray()
    return (weights.argmax(axis=1) == labels)[weights.max(axis=1) < _BORDER * weights.sum(axis=1)]


def nearest_centroid_agreement(points: np.ndarray, labels: np.ndarray) -> float:
    """Return the share of cells that lie nearest to the mean of their own label, as all do in k-means clusters."""
    members = sparse.csr_array((np.ones(len(labels)), (labels, np.arange(len(labels)))))
    centred = points - points.mean(axis=0)
    centroids = members @ centred / np.maximum(members.sum(axis=1), 1)[:, None]
    return float(np.mean((np.square(centroids).sum(axis=1) - 2 * centred @ centroids.T).argmin(axis=1) == labels))


def strongest_association(labels: np.ndarray, groups: np.ndarray) -> float:
    """Return the highest correlation between belonging to any one label and belonging to any one group."""
    table = sparse.coo_array(sparse.csr_array((np.full(len(labels), 1 / len(labels)), (labels, groups))))
    p, q = table.sum(axis=1)[table.row], table.sum(axis=0)[table.col]
    return float(np.max((table.data - p * q) / np.sqrt(np.maximum(p * (1 - p) * q * (1 - q), 1e-300))))
