"""The shape of a training curve. Every measure is a ratio, since histories differ in their units."""

import numpy as np
import pandas as pd

_LEVEL = 0.02


def fall(curve: np.ndarray) -> float:
    """Return the fall from the first value to the last few, as a share of the first."""
    return float((curve[0] - _end(curve)) / (abs(curve[0]) or 1))


def late_slope(curve: np.ndarray) -> float:
    """Return the slope over the last fifth as a share of the mean slope, or 0 if the last fifth is level."""
    steps, late = _last_fifth(curve)
    whole = curve[0] - _end(curve)
    if whole <= 0 or late <= _LEVEL * abs(_end(curve)):
        return 0.0
    return float(late / steps / (whole / (len(curve) - 1)))


def late_change(curve: np.ndarray) -> float:
    """Return the change over the last fifth, either way, as a share of the level there."""
    steps, late = _last_fifth(curve)
    return float(abs(late) / (np.abs(curve[-1 - steps :]).max() or 1))


def share_of_peak(curve: np.ndarray) -> float:
    """Return the final level as a share of the highest."""
    return float(_end(curve) / curve.max()) if curve.max() > 0 else 0.0


def rebound(curve: np.ndarray) -> float:
    """Return the rise from the smoothed curve's lowest point to its end, as a share of its level or of its fall."""
    smooth = pd.Series(curve).rolling(1 + 2 * (len(curve) // 20), center=True, min_periods=1).median().to_numpy()
    return float((smooth[-1] - smooth.min()) / (max(abs(smooth.min()), curve[0] - smooth.min()) or 1))


def _end(curve: np.ndarray) -> float:
    return float(np.median(curve[-max(1, len(curve) // 20) :]))


def _last_fifth(curve: np.ndarray) -> tuple[int, float]:
    """Return the number of steps in the last fifth, and the fall over them along a fitted line."""
    steps = max(1, len(curve) // 5)
    return steps, float(-np.polyfit(np.arange(steps + 1), curve[-1 - steps :], 1)[0] * steps)
