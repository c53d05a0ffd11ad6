"""Scores of predicted labels, from integer codes."""

import numpy as np
import pandas as pd

from vae_eval.metrics.stats.groups import ratio


def confusion(
    truth: np.ndarray, predicted: np.ndarray, n_classes: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """Count cells, or sum their weights, by true class (rows) and predicted class (columns)."""
    pairs = truth.astype(np.int64) * n_classes + predicted
    return np.bincount(pairs, weights, minlength=n_classes**2).reshape(n_classes, n_classes)


def accuracy(counts: np.ndarray) -> float:
    """Return the share of cells on the diagonal of a confusion matrix."""
    return float(np.trace(counts) / counts.sum())


def f1_scores(counts: np.ndarray) -> np.ndarray:
    """Return each class's F1 from a confusion matrix: NaN for a class with no true cell."""
    true = counts.sum(axis=1)
    return ratio(2 * np.diagonal(counts), (true + counts.sum(axis=0)) * (true > 0))


def macro_f1(counts: np.ndarray) -> float:
    """Average F1 over the classes that have true cells. One that is never predicted counts as 0."""
    return float(np.nanmean(f1_scores(counts)))


def per_class(counts: np.ndarray, names: np.ndarray) -> pd.DataFrame:
    """Tabulate `n_cells`, `precision`, `recall` and `f1` by label. Precision is NaN for a class never predicted."""
    hits, true = np.diagonal(counts), counts.sum(axis=1)
    columns = {"precision": ratio(hits, counts.sum(axis=0)), "recall": ratio(hits, true), "f1": f1_scores(counts)}
    return pd.DataFrame({"n_cells": true, **columns}, pd.Index(names, name="label"))


def confusion_table(counts: np.ndarray, names: np.ndarray) -> pd.DataFrame:
    """Label a confusion matrix, in a form that can be stored."""
    return pd.DataFrame(counts, pd.Index(names, name="label"), pd.Index(names, name="predicted"))
