"""Each cell's misfit, and the cells that set its scale."""

from dataclasses import dataclass

import numpy as np

from vae_eval.data.names import name_hashes
from vae_eval.evaluate.intrinsic.likelihood import require_finite
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream, Streams
from vae_eval.evaluate.setup.training_cells import in_model_data, trained_on
from vae_eval.metrics.intrinsic.gap import are_exchangeable
from vae_eval.metrics.misfit.scale import FEWEST_CELLS, Scale, among_training_cells
from vae_eval.models.inputs import Inputs
from vae_eval.models.residuals.passes import by_cell

_LEAD = 1.0  # by which the excess must be the worse, so that ordinary cells stay centred on 0
_WHOLE = 0.9  # of the training cells
_NO_TRAINING_CELLS = (
    f"Fewer than {FEWEST_CELLS} training cells are known, so misfit is relative to the cells at hand, and allows "
    "nothing for training. Pass data that hold them, marked by split_key if the model has no record."
)
_NO_HELD_OUT_CELLS = (
    f"Fewer than {FEWEST_CELLS} held-out cells are like the training cells, so nothing is allowed for training."
)


@dataclass(frozen=True)
class Scored:
    """Cells with their latent and, by modality, their depth and their residuals, NaN where they lack it.

    The residuals are two logarithms: of their sum, and of that over what the decoder expects.
    """

    latent: np.ndarray
    depths: dict[str, np.ndarray]
    residuals: dict[str, np.ndarray]

    @classmethod
    def of(cls, inputs: Inputs, rows: np.ndarray) -> Scored:
        """Run these cells through the model."""
        latent, sums, least = by_cell(inputs, rows)
        require_finite(latent, "latent values")
        depths, residuals = {}, {}
        for name, both in sums.items():
            present = inputs.present(name)[rows]
            require_finite(np.where(present[:, None], both, 0), "reconstructions")
            depths[name] = _depths(inputs, name, rows, least.get(name))
            observed, expected = np.log(np.where(present[:, None], np.maximum(both, 1e-12), np.nan)).T
            residuals[name] = np.column_stack([observed, observed - expected])
        return cls(latent, depths, residuals)

    def take(self, cells: np.ndarray) -> Scored:
        """Keep some cells."""
        depths, residuals = ({name: x[cells] for name, x in each.items()} for each in (self.depths, self.residuals))
        return Scored(self.latent[cells], depths, residuals)


@dataclass(frozen=True)
class Misfit:
    """Per cell, the `misfit`: the worse of the residuals' size and of their `excess` over what the decoder expects.

    The size finds cells that the decoder explains by a vague profile, such as doublets. The excess finds those whose
    few genes leave small residuals even where they are wrong, such as platelets.

    `gap` is what a typical held-out cell was allowed, and `remark` says why if that is NaN.
    """

    misfit: np.ndarray
    excess: np.ndarray
    gap: float
    remark: str


def standardise(setup: Setup, rows: np.ndarray, scored: Scored, n_uniform: int) -> Misfit:
    """Put cells on the scale of the training cells. The first `n_uniform` of `rows` are a uniform sample."""
    reference, typical, held_out, remark = _reference(setup, rows[:n_uniform], scored)
    totals, n_modalities, gaps = np.zeros((2, len(rows))), np.zeros(len(rows)), []
    trained = ~_unseen(setup)[rows]
    for name, residuals in scored.residuals.items():
        known, present = (np.isfinite(cells.residuals[name][:, 0]) for cells in (reference, scored))
        if (known & typical).sum() < FEWEST_CELLS:
            continue
        n_modalities += present
        fitted, depths, masks = reference.residuals[name], reference.depths[name], (known & typical, known & held_out)
        # The size of the residuals goes on growing with depth. Their excess has no reason to.
        scales = [Scale.fit(fitted[:, 0], depths, *masks, extend=True), Scale.fit(fitted[:, 1], depths, *masks)]
        size, excess = (scale(residuals[:, i], scored.depths[name], trained) for i, scale in enumerate(scales))
        totals += np.where(present, [np.maximum(size, excess - _LEAD), excess], 0)
        gaps += [scales[0].gap] if scales[0].allowance else []
    misfit, excess = totals / np.sqrt(np.where(n_modalities > 0, n_modalities, np.nan))
    return Misfit(misfit, excess, sum(gaps) / len(gaps) ** 0.5 if gaps else np.nan, remark)


def groupings(setup: Setup, rows: np.ndarray) -> list[np.ndarray]:
    """Return these cells' codes of labels and of batches, as far as there are any."""
    return [groups.codes[rows] for groups in (setup.labels, setup.batches) if groups is not None]


def _unseen(setup: Setup) -> np.ndarray:
    """Mark the cells that are new to the model. A training cell whose values were edited is not."""
    record = trained_on(setup.cache)
    return ~setup.claimed.train if record is None else record[1] | setup.claimed.test


def _depths(inputs: Inputs, name: str, rows: np.ndarray, least: np.ndarray | None) -> np.ndarray:
    """Return the log of the total counts, or what tells most of it in other values."""
    totals = inputs.stats[name].totals[rows]
    if inputs.stats[name].lowest < 0:
        return totals
    # In normalised values the smallest stands for one molecule, and so shrinks with depth. In others it is constant.
    if least is not None and (finite := np.isfinite(least)).any() and np.mean(least[finite] == least.min()) < 0.5:
        return -np.log(np.where(finite, least, least[finite].max()))
    return np.log1p(totals)


def _reference(setup: Setup, rows: np.ndarray, scored: Scored) -> tuple[Scored, np.ndarray, np.ndarray, str]:
    """Return cells with masks of the typical and the comparable held-out ones, and why the latter might be too few.

    They come from the data, or else from the data that the model holds: a query alone has no typical cell, and a
    subset of one badly explained type must not become its own measure.
    """
    claimed, stored, size = setup.claimed, setup.cache.training_inputs, setup.preset.misfit_cells
    training = setup.inputs.model.training
    trained, held_out = claimed.train[rows], claimed.test[rows]
    # Cells that were set aside before training differ from training cells in nothing else. New ones may.
    set_aside = held_out & (in_model_data(setup.cache) | (setup.cache.split(setup.split_key) == "test"))[rows]
    by_design = set_aside.sum() >= FEWEST_CELLS
    whole = trained.sum() >= FEWEST_CELLS and claimed.train.sum() >= _WHOLE * training.n_cells
    if not (by_design and whole) and stored not in (None, setup.inputs) and training.n_cells:
        assert stored is not None
        own = np.flatnonzero(stored.measured & stored.readable)
        own = Streams(setup.seed).shuffled(own, name_hashes(stored.data.obs_names), Stream.MISFIT_REFERENCE)[:size]
        was_trained = np.isin(own, [] if training.rows is None else training.rows)
        if was_trained.sum() >= FEWEST_CELLS and (trained.sum() < FEWEST_CELLS or (~was_trained).sum() >= FEWEST_CELLS):
            reference = Scored.of(stored, own)
            alike = among_training_cells(reference.latent, was_trained)
            return reference, was_trained, alike, _NO_HELD_OUT_CELLS
    if trained.sum() < FEWEST_CELLS:
        everyone = np.ones(min(size, len(rows)), bool)
        return scored.take(np.flatnonzero(everyone)), everyone, ~everyone, _NO_TRAINING_CELLS
    held_out = set_aside if by_design else held_out
    cells = np.concatenate([np.flatnonzero(trained)[:size], np.flatnonzero(held_out)[: size // 4]])
    reference, trained = scored.take(cells), trained[cells]
    alike = among_training_cells(reference.latent, trained, groupings(setup, rows[cells]))
    if (
        not by_design
        and alike.any()
        and not are_exchangeable(alike[trained | alike], reference.latent[trained | alike])
    ):
        alike[:] = False
    return reference, trained, alike, _NO_HELD_OUT_CELLS
