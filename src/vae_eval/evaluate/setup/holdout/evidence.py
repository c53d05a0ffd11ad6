"""What a model's likelihoods show of which cells it was trained on."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from vae_eval.data.names import name_hashes
from vae_eval.evaluate.setup.cache import Cache
from vae_eval.evaluate.setup.holdout.claimed import Holdout
from vae_eval.evaluate.setup.holdout.duplicates import near_duplicates
from vae_eval.evaluate.setup.null_model import NullModel, fit_null_model
from vae_eval.evaluate.setup.presets import Preset
from vae_eval.evaluate.setup.streams import Stream, Streams
from vae_eval.metrics.intrinsic.gap import are_exchangeable, generalisation_gaps, vanishes_in_part
from vae_eval.models import passes
from vae_eval.models.inputs import Rows

_FEWEST_CELLS = 10
_DRAWS = 4
_CLEAR = 3.0  # standard errors
_PARTS = 4
_MOST_LEVELS = 50
# Training and held-out loss differ by up to the number of weights per training cell (Akaike 1974), and in scVI on real
# cells by under a fifth of that. At this many weights per nat of gain, over two thirds of the gain are then real.
_WEIGHTS_PER_NAT = 1.5
_EPOCHS_TO_MEMORISE = 100  # fewer use that much less of the room
_OVERFITTED = 0.75  # the gap, as a share of the gain
_SLIGHT_OVERLAP = 0.2
# An untrained model's loss is far above a trained one's for about this many steps, which the first epoch averages in.
_FIRST_STEPS = 20
_BATCH_SIZE = 128
_FALL_FROM_SCRATCH = 0.25


@dataclass(frozen=True)
class _Scored:
    """Per cell, the model's gain over the null model, and features that the gain depends on in any case."""

    cells: Rows
    gain: np.ndarray
    features: np.ndarray


@dataclass(frozen=True, eq=False)
class Evidence:
    """Measurements on samples of cells, each made only if it is asked for."""

    cache: Cache
    streams: Streams
    preset: Preset

    def training_cells(self, claim: Holdout) -> Rows | None:
        """Sample training cells from the data or, where those have too few, from the data that the model holds."""
        inputs, stored = self.cache.inputs, self.cache.training_inputs
        size, rows = max(self.preset.null_cells, self.preset.likelihood_cells), inputs.model.training.rows

        def draw() -> Rows | None:
            if (claim.train & inputs.measured).sum() >= _FEWEST_CELLS:
                return self._sample(Rows(inputs, np.flatnonzero(claim.train)), Stream.TRAINING_CELLS, size)
            if stored is None or rows is None or len(rows) < _FEWEST_CELLS:
                return None
            return self._sample(Rows(stored, rows), Stream.TRAINING_CELLS, size)

        return self.cache.get(("training cells", self.streams, size, np.packbits(claim.train).tobytes()), draw)

    def began_trained(self, claim: Holdout) -> bool:
        """Say whether the history misses earlier training: a whole one shows the model making all of its gain."""
        training = self.cache.inputs.model.training
        if not len(training.losses):
            return False
        first_epoch = max(1.0, training.n_cells / _BATCH_SIZE / _FIRST_STEPS)
        fall = (training.losses[0] - training.losses.min()) * first_epoch
        if fall >= _FALL_FROM_SCRATCH * abs(training.losses[0]):
            return False
        train = self._train(claim)
        return train is not None and bool(fall < train.gain.mean())

    def has_no_room(self, claim: Holdout) -> bool:
        """Say whether the model has too few weights to owe its gain on the training cells to memory."""
        model, train = self.cache.inputs.model, self._train(claim)
        if train is None or model.module is None:
            return False
        n_weights = sum(weight.numel() for weight in model.module.parameters())
        training = model.training
        whole = len(training.losses) and not (training.repeated or claim.began_trained)
        used = min(1.0, len(training.losses) / _EPOCHS_TO_MEMORISE) if whole else 1.0
        return bool(0 < used * n_weights <= _WEIGHTS_PER_NAT * train.gain.mean() * training.n_cells)

    def has_no_gain(self, claim: Holdout) -> bool:
        """Say whether the model is no better than the null model even on its training cells, nor on most of them."""
        train = self._train(claim)
        return train is not None and bool(max(train.gain.mean(), np.median(train.gain)) <= 0)

    def validation_cells_fit_worse(self, claim: Holdout, *, doubtful: bool) -> bool:
        """Test the cells that the model's own split left out, in the data that it holds."""
        stored, rows = self.cache.training_inputs, self.cache.inputs.model.training.rows
        if not claim.recorded or stored is None or rows is None:
            return False
        left_out = np.ones(stored.data.n_obs, bool)
        left_out[rows] = False
        return self._fit_worse(claim, Rows(stored, np.flatnonzero(left_out)), doubtful)

    def fit_worse(self, claim: Holdout, cells: np.ndarray, *, doubtful: bool) -> bool:
        """Test the cells of a mask."""
        return self._fit_worse(claim, Rows(self.cache.inputs, np.flatnonzero(cells)), doubtful)

    def near_duplicates(self, holdout: Holdout) -> tuple[np.ndarray, np.ndarray]:
        """Mark the held-out cells that were checked for near-copies among the training cells, and those that have one.

        A sample of the training cells shows whether there are copies. Only then are all searched.
        """
        inputs, train = self.cache.inputs, self.training_cells(holdout)
        checked, copies = np.zeros((2, len(holdout.test)), bool)
        if train is None or not holdout.test.any():
            return checked, copies
        test = self._sample(
            Rows(inputs, np.flatnonzero(holdout.test)), Stream.HELD_OUT_CELLS, self.preset.likelihood_cells
        )
        checked[test.rows] = True
        copies[test.rows] = near_duplicates(test, train, self.streams.rng(Stream.SKETCH))
        every = np.flatnonzero(holdout.train) if train.inputs is inputs else inputs.model.training.rows
        if copies.any() and every is not None and len(every) > len(train.rows):
            copies[test.rows] |= near_duplicates(test, Rows(train.inputs, every), self.streams.rng(Stream.SKETCH))
        return checked, copies

    def _fit_worse(self, claim: Holdout, cells: Rows, doubtful: bool) -> bool:
        """Say whether these cells fit worse than training cells, by more than anything else would explain."""
        train = self._train(claim)
        cells = self._sample(cells, Stream.HELD_OUT_CELLS, self.preset.verified_cells // 2)
        if train is None or len(cells.rows) < _FEWEST_CELLS or not train.gain.mean() > 0:
            return False
        test = self._score(cells, claim)
        loss, features = -np.concatenate([train.gain, test.gain]), np.vstack([train.features, test.features])
        held_out = np.arange(len(loss)) >= len(train.gain)
        if not np.isfinite(loss).all() or not np.isfinite(features).all():
            return False
        (gap,) = generalisation_gaps(loss, held_out.astype(int), features)
        least, gain = gap.value - _CLEAR * gap.error, train.gain.mean()
        if least > _OVERFITTED * gain:  # cells that were trained on could only make the model look better
            return True
        if least <= (self._gap_of_latest_run() if doubtful else 0) or not are_exchangeable(held_out, features):
            return False
        # A gap shows that some of the cells are unseen. The others must be too few to hide an overfitted model.
        if gap.overlap > _SLIGHT_OVERLAP and gap.value + 2 * gap.error > _OVERFITTED * gain * (1 - gap.overlap):
            return False
        # Reordering part of the data leaves a gap in the rest, so it must be there throughout.
        fingerprints, first = np.unique(cells.inputs.fingerprints, return_index=True)
        train_rows = first[pd.Index(fingerprints).get_indexer(train.cells.inputs.fingerprints[train.cells.rows])]
        edges = np.quantile(cells.rows, np.arange(1, _PARTS) / _PARTS)
        parts = np.searchsorted(edges, np.concatenate([train_rows, cells.rows]))
        features = np.column_stack([features, np.eye(_PARTS)[parts]])
        return not vanishes_in_part(generalisation_gaps(loss, (1 + parts) * held_out, features))

    def _gap_of_latest_run(self) -> float:
        """Bound the gap that the latest run alone could have opened, had earlier training seen every cell.

        It can improve the training cells by as much as its loss moved, and forget the others by about as much again.
        """
        training = self.cache.inputs.model.training
        losses = training.losses[training.latest_run :]
        start_unknown = training.repeated and not training.continued and not training.latest_run
        return np.inf if start_unknown or len(losses) <= 2 else 2 * float(np.ptp(losses))

    def _sample(self, cells: Rows, stream: Stream, size: int) -> Rows:
        inputs, rows = cells.inputs, cells.rows[(cells.inputs.measured & cells.inputs.readable)[cells.rows]]
        hashes = self.cache.name_hashes if inputs is self.cache.inputs else name_hashes(inputs.data.obs_names)
        return Rows(inputs, self.streams.shuffled(rows, hashes, stream, size))

    def _halves(self, claim: Holdout) -> tuple[Rows, Rows] | None:
        """Return training cells that fit the null model, and others to score, so that it has seen neither side."""
        train = self.training_cells(claim)
        if train is None or len(train.rows) < 2 * _FEWEST_CELLS or "likelihood" in train.inputs.model.limits:
            return None
        n_fitted = min(len(train.rows) // 2, self.preset.verified_cells // 2)
        fitted, scored = np.split(train.rows[: n_fitted + self.preset.verified_cells], [n_fitted])
        return Rows(train.inputs, fitted), Rows(train.inputs, scored)

    def _null(self, claim: Holdout) -> NullModel:
        halves = self._halves(claim)
        assert halves is not None
        return self.cache.get(
            ("verifying null", self.streams, halves[0].rows.tobytes()), lambda: fit_null_model(*halves[0])
        )

    def _train(self, claim: Holdout) -> _Scored | None:
        if (halves := self._halves(claim)) is None:
            return None
        key = ("verifying gain", self.streams, halves[1].rows.tobytes())
        return self.cache.get(key, lambda: self._score(halves[1], claim))

    def _score(self, cells: Rows, claim: Holdout) -> _Scored:
        inputs, rows = cells
        scores, latent, null = inputs.side_by_side(
            lambda: passes.cell_scores(inputs, rows, _DRAWS, self.streams.rng(Stream.VERIFICATION)),
            lambda: passes.latent_means(inputs, rows),
            lambda: self._null(claim),
        )
        gain = np.nansum(list(null.compare(inputs, rows, scores)[1].values()), axis=0)
        features = [latent]
        for stats in inputs.stats.values():
            features += [stats.totals[rows], np.log1p(np.abs(stats.totals[rows])), stats.detected[rows]]
        for covariate in inputs.model.covariates:
            if covariate.categories is not None and len(covariate.categories) <= _MOST_LEVELS:
                features.append(np.eye(len(covariate.categories))[inputs.covariates[covariate.key][rows]])
        return _Scored(cells, gain, np.column_stack(features).astype(np.float64))
