"""How much of a prediction's squared error is sampling noise, for which it is not charged."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from vae_eval.evaluate.perturbation.inputs.predictions import Predictions
from vae_eval.evaluate.perturbation.inputs.screen import FEWEST_CELLS, Screen
from vae_eval.metrics.perturbation.shifts import dots

_CELLS_IN_A_ROW = 50  # a prediction without cells may be the mean of so few, and is then not failed for their noise
_SLACK = 2.0  # on bounds, which are themselves estimates
_FEWEST_COUNTS = 8
_FEWEST_GENES, _TESTED_GENES = 48, 512
_TESTED_CONDITIONS = 64
_QUIET = 2.5  # standard errors
_NONE_AND_ONCE = (0.35, 0.8)


@dataclass(frozen=True)
class PredictionNoise:
    """By condition, the variances that are taken off the squared error of the predicted shift.

    Attributes
    ----------
    of_cells, of_controls
        That of the predicted cells, and that of the real controls where the prediction has not subtracted these.
    possible
        The most that the two could be together. It raises the upper end of the interval of skill, and nothing else.
    shared
        How many times, from 0 to 1, the predictions have subtracted the real controls, as the true shifts have once.
    """

    of_cells: np.ndarray
    of_controls: np.ndarray
    possible: np.ndarray
    shared: float = 0.0

    @property
    def total(self) -> np.ndarray:
        """All that is taken off."""
        return self.of_cells + self.of_controls


def prediction_noise(screen: Screen, predicted: Predictions, rows: np.ndarray, deciding: np.ndarray) -> PredictionNoise:
    """Estimate the noise of these conditions' predictions. The `deciding` ones show how these use the controls.

    The spread of predicted cells says what noise their mean has only if they are independent draws. So no more is
    granted than as many real cells would have, nor more than is visible in the predicted shift.
    """
    n = len(screen.true)
    real = screen.bulks
    if real is None or not len(rows):
        return PredictionNoise(np.zeros(n), np.zeros(n), np.zeros(n))
    truth, controls = screen.noise
    white = np.zeros(n)
    sizes = np.where(predicted.has_spread, (predicted.bulks or real).sizes[:n], _CELLS_IN_A_ROW)
    white[rows] = _white_noise(screen, predicted.shifts, rows, float(np.median(sizes[rows])))
    tested = deciding if len(deciding) else rows
    shared = _shared_controls(screen, predicted, tested[:: -(-len(tested) // _TESTED_CONDITIONS)], white)
    of_controls = (1 - shared) ** 2 * controls
    visible = _SLACK * white * controls
    control_rows = screen.design.control_rows
    per_cell = np.maximum(truth * real.sizes[:n], controls * real.sizes[control_rows])
    # A mean row, and the mean of the controls that it was compared with, may each hold noise that cannot be measured.
    unknown = (not predicted.decoded) * (1 + (1 - shared) * predicted.own_controls) * per_cell / _CELLS_IN_A_ROW
    least, most = np.zeros(n), unknown
    if (bulks := predicted.bulks) is not None:
        noise = bulks.total_noise * (bulks.sizes >= FEWEST_CELLS)
        treated = np.minimum(noise[:n], _SLACK * per_cell / np.maximum(bulks.sizes[:n], 1))
        untreated = noise[control_rows] * predicted.own_controls
        # Both may be decoded from the same cells, and their noise then cancels in the shift.
        least = np.abs(treated - untreated) * predicted.has_spread
        most = np.where(predicted.has_spread, bulks.total_noise[:n] + untreated, unknown)
    # A profile that was built on the real controls has their noise, which its cells' spread counts a second time.
    counted = np.where(predicted.own_controls, 0, of_controls)
    of_cells = np.clip(least - counted, 0, visible)
    unsure = np.where(predicted.has_spread & ~predicted.own_controls, 0, controls)
    possible = np.maximum(np.minimum(most, visible) + unsure, of_cells + of_controls)
    return PredictionNoise(of_cells, of_controls, possible, shared)


def _white_noise(screen: Screen, shifts: np.ndarray, rows: np.ndarray, n_cells: float) -> np.ndarray:
    """Bound the noise in these shifts, as a multiple of the controls', by how closely their calmest genes agree.

    Sampling noise reaches every gene, whereas a response leaves many alone. Genes are left out if they would have few
    counts in `n_cells` cells, as their noise is then far from normal.
    """
    bulks = screen.bulks
    assert bulks is not None
    white = np.zeros(len(rows))
    for control in np.unique(screen.design.control_rows[rows]):
        counts = (
            bulks.means[control] ** 2 / np.maximum(bulks.variances[control], 1e-12) * (bulks.variances[control] > 0)
        )
        enough = (counts * np.minimum(1, n_cells / bulks.sizes[control]) >= _FEWEST_COUNTS).sum()
        genes = np.argsort(-counts, kind="stable")[: max(enough, _FEWEST_GENES)]
        genes = genes[:: -(-len(genes) // _TESTED_GENES)]
        inside = screen.design.control_rows[rows] == control
        values = shifts[rows[inside, None], genes]
        values -= np.sort(values, axis=1)[:, len(genes) // 2, None]
        errors = np.sqrt(np.maximum(screen.control_noise[control - len(shifts), genes], 1e-12))
        white[inside] = np.sort(np.abs(values) / errors, axis=1)[:, len(genes) // 4]
    return (white / ndtri(0.625)) ** 2


def _shared_controls(screen: Screen, predicted: Predictions, rows: np.ndarray, white: np.ndarray) -> float:
    """Estimate how many times the shifts subtract the real controls. They cannot without showing the `white` noise.

    A shift that was taken here, from predicted cells, does. For the others it shows in their covariance with the true
    shifts, over the genes that do not clearly respond. Weak responses add to that, and a prediction either subtracts
    these controls or does not, so a small estimate counts as none and a large one as once.
    """
    estimate = np.sqrt(np.median(white[rows]))
    if not (predicted.has_spread & ~predicted.own_controls)[rows].all():
        treated, controls = screen.gene_noise(rows)
        true, noise = screen.true[rows], np.maximum(treated + controls, 1e-12)
        quiet = (controls > 0) & (true**2 < _QUIET**2 * noise)
        covariance = dots(true * predicted.shifts[rows], quiet / noise).sum()
        # Cutting off the tails of a normal variable leaves about the cube of the kept share of its variance.
        expected = dots(controls, quiet / noise).sum() * (quiet.sum() / max(1, (controls > 0).sum())) ** 3
        estimate = min(estimate, covariance / expected if expected > 0 else 1)
    return float(np.interp(estimate, _NONE_AND_ONCE, [0, 1]))
