"""Linear discriminant analysis, which unlike a vote of neighbours is robust to added noise."""

import threading

import numpy as np

# scikit-learn's input check swaps the process's warning filters, and two threads at once would leave them changed.
_sklearn_in_use = threading.Lock()


class Discriminant:
    """Normal classes with one covariance, fitted to some points and their label codes."""

    def __init__(self, points: np.ndarray, codes: np.ndarray) -> None:
        from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

        self._classes, self._sizes = np.unique(codes, return_counts=True)
        self._model = None
        if 1 < len(self._classes) < len(np.unique(points, axis=0)):  # else one class, or no variance within classes
            with _sklearn_in_use:
                self._model = LinearDiscriminantAnalysis().fit(points.astype(np.float64), codes)

    def classify(self, points: np.ndarray) -> np.ndarray:
        """Return each point's likeliest class."""
        return self._classes[self._probabilities(points).argmax(axis=1)]

    def draw(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw each point's class by its probabilities."""
        below = self._probabilities(points).cumsum(axis=1)[:, :-1] < rng.random((len(points), 1))
        return self._classes[below.sum(axis=1)]

    def _probabilities(self, points: np.ndarray) -> np.ndarray:
        if self._model is None:
            return np.tile(self._sizes / self._sizes.sum(), (len(points), 1))
        with _sklearn_in_use:
            return self._model.predict_proba(points)
