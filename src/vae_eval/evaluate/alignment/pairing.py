"""Every alignment score of one pair of modalities."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from vae_eval.data.labels import Labels
from vae_eval.metrics.alignment import matching as alignment
from vae_eval.metrics.alignment.matching import Metric, Ranks
from vae_eval.metrics.labels import classification
from vae_eval.metrics.stats import intervals
from vae_eval.metrics.stats.jackknife import Jackknifed, classification_scores
from vae_eval.metrics.stats.sampling import Sample
from vae_eval.results import Estimate, Result

_CURVE_POINTS = 40
_BASELINE_TRANSFERS = 3_000
_POOLED_PER_VOTE = 2.5
_NO_LABELS = "There are no cell types to transfer, so mixing may hide mismatched types. Pass label_key."


@dataclass(frozen=True)
class Options:
    """The distance, and the number of neighbours that each score takes."""

    metric: Metric = "euclidean"
    recall_ks: tuple[int, ...] = (1, 10, 50)
    k_mixing: int = 20
    k_entropy: int = 30
    k_transfer: int = 15


class Pairing:
    """Scores two embeddings of the same cells, which come in a random order. The `sample` is scored against all.

    `result` gathers the scores and tables of the pair, and `directions` the scores from each side.
    The intervals of a sample that is not complete cover what all these cells would give or, to `generalise` as those
    of a complete one do, what other cells like them would.
    With `panels`, a code per cell, a partner is ranked within its panel: which features a cell has is no match.
    """

    def __init__(
        self,
        names: tuple[str, str],
        labels: Labels | None,
        options: Options,
        sample: Sample,
        panels: np.ndarray | None,
        *,
        generalise: bool,
    ) -> None:
        self.result, self.directions = Result("align"), (Result("align"), Result("align"))
        self._names = names
        self._labels = labels
        self._options = options
        self._sample = sample
        self._panels = panels
        self._generalise = generalise
        self._per_cell: dict[str, np.ndarray] = {}
        self._curve: dict[str, np.ndarray] = {}
        ks = np.unique([*np.geomspace(1, sample.total - 1, _CURVE_POINTS).round(), *options.recall_ks]).astype(int)
        self._curve_ks = ks[ks < sample.total]

    def score(self, first: np.ndarray, second: np.ndarray, baseline: list[np.ndarray] | str) -> None:
        """Score the embeddings beside the `baseline`'s, or record the reason given for having none."""
        metric, embeddings = self._options.metric, zip(self._names, (first, second), strict=True)
        points = alignment.coordinates(first, second, metric)
        self._match("", points)
        collapsed = [name for name, z in embeddings if alignment.is_collapsed(z, metric)]
        foreign = None if collapsed else self._neighbors(points)
        self._transfer("", points, foreign)
        if collapsed:
            reason = f"The embedding of {' and '.join(map(repr, collapsed))} has collapsed: all cells lie on one point."
            self.result.undefined(["modality_mixing", "modality_entropy"], reason)
        else:
            self._mix(foreign)
        if isinstance(baseline, str):
            self.result.undefined(["cca_foscttm", "foscttm_gain"], baseline)
        else:
            points = alignment.coordinates(baseline[0], baseline[1], metric)
            self._match("cca_", points)
            self._transfer("cca_", points, None)
            self._gain("foscttm_gain", "cca_foscttm", "foscttm")
            self._gain("label_transfer_gain", "label_transfer_accuracy", "cca_label_transfer_accuracy")
        self.result.tables["recall_curve"] = pd.DataFrame(self._curve, pd.Index(self._curve_ks, name="k"))
        if self._labels is not None:
            self.result.tables["per_label"] = self._per_label(self._labels)

    def _match(self, prefix: str, points: list[np.ndarray]) -> None:
        n, codes = len(points[0]), None if self._labels is None else self._labels.codes
        n_others, among = np.array([n - 1]), f"There are only {n:,} paired cells"
        if self._panels is not None and codes is not None:
            codes = np.where(codes < 0, -1, codes * (self._panels.max() + 1) + self._panels)
        overall, within_type = alignment.partner_ranks(points[0], points[1], codes, self._sample.rows)
        if self._panels is not None:
            overall = alignment.partner_ranks(points[0], points[1], self._panels, self._sample.rows)[1]
            n_others, among = alignment.rivals_within(self._panels), "No panel has enough paired cells"
        self._rank_scores(prefix, overall, n_others, among, not prefix)
        if codes is not None:
            too_few = "No cell type has enough paired cells"
            self._rank_scores(f"{prefix}within_type_", within_type, alignment.rivals_within(codes), too_few, not prefix)
        ks = self._curve_ks
        sizes, counts = np.unique(n_others + 1, return_counts=True)
        chance = np.average(np.minimum(ks[:, None] / sizes, 1), axis=1, weights=counts)
        self._curve |= {"chance": chance, f"{prefix}recall": overall.recall_curve(ks, self._sample.weights)}

    def _rank_scores(self, prefix: str, ranks: Ranks, n_others: np.ndarray, too_few: str, chance: bool) -> None:
        """Record the scores of the sample's `ranks`, and the chance levels that follow from all cells' `n_others`."""
        scores = [
            ("foscttm", ranks.foscttm, None),
            *((f"recall_at_{k}", ranks.recall(k), k) for k in self._options.recall_ks),
        ]
        for name, values, k in scores:
            if np.isnan(values[0]).all():
                self.result.undefined([prefix + name], f"{too_few}, so any embedding would reach a perfect {name}.")
                continue
            self._record(prefix + name, values, share=k is not None)
            if chance:
                self.result.record(
                    f"chance_{prefix}{name}", 0.5 if k is None else np.mean(k / (n_others[n_others >= k] + 1))
                )

    @property
    def _mixing_ks(self) -> dict[str, int]:
        return {"modality_mixing": self._options.k_mixing, "modality_entropy": self._options.k_entropy}

    def _neighbors(self, points: list[np.ndarray]) -> np.ndarray | None:
        """Search both modalities together: far enough for mixing and, where they mix well, for label transfer too."""
        n = len(points[0])
        ks = [k for k in self._mixing_ks.values() if k < n]
        if ks and self._labels is not None:
            ks.append(min(int(_POOLED_PER_VOTE * self._options.k_transfer), n))
        return alignment.foreign_neighbors(points[0], points[1], max(ks), self._sample.rows) if ks else None

    def _mix(self, foreign: np.ndarray | None) -> None:
        n = self._sample.total
        for name, k in self._mixing_ks.items():
            if foreign is None or k >= n:
                reason = f"With {n} paired cells, {k} neighbours span both modalities however far apart they lie."
                self.result.undefined([name], reason)
                continue
            share, mixing = np.count_nonzero(foreign[:, :, :k] >= 0, axis=2) / k, name == "modality_mixing"
            self._record(name, share if mixing else alignment.mixing_entropy(share))
            balanced = alignment.balanced_mixing(n) if mixing else alignment.balanced_entropy(n, k)
            self.result.record(f"balanced_{name}", balanced)

    def _transfer(self, prefix: str, points: list[np.ndarray], foreign: np.ndarray | None) -> None:
        labels, k, sample = self._labels, self._options.k_transfer, self._sample
        names = [f"{prefix}label_transfer_accuracy", f"{prefix}worst_direction_macro_f1"]
        if labels is None:
            within = [
                f"{prefix}{name}"
                for name in ("within_type_foscttm", *(f"within_type_recall_at_{k}" for k in self._options.recall_ks))
            ]
            return self.result.undefined(names + within, _NO_LABELS)
        labelled, n_types, sizes = labels.codes[sample.rows] >= 0, len(labels.names), labels.sizes
        if n_types < 2 or sizes.sum() <= k or labelled.sum() < 2:
            reason = f"Label transfer needs two cell types, and more than {k} paired cells with a label."
            return self.result.undefined(names, reason)
        if (
            prefix and self._sample.is_complete
        ):  # the baseline is only a reference, so it is tried on fewer cells, though all vote
            labelled &= np.cumsum(labelled) <= _BASELINE_TRANSFERS
        chosen = sample.take(labelled)
        truth, hits, macro, confusions = labels.codes[chosen.rows], np.full((2, len(sample)), np.nan), [], {}
        for side, direction in enumerate(self.directions):
            nearby = None if foreign is None else foreign[1 - side][labelled]
            predicted = alignment.transfer_labels(points[side], labels.codes, points[1 - side][chosen.rows], k, nearby)
            hits[side, labelled] = predicted == truth
            counts = classification.confusion(truth, predicted, n_types, chosen.weights)
            score = classification_scores(truth, predicted, n_types, chosen.weights)["macro_f1"]
            macro.append(
                score.estimate(lowest=0)
                if self._sample.is_complete or self._generalise
                else _of_all(score, counts, chosen)
            )
            direction.record(f"{prefix}macro_f1", macro[-1])
            if not prefix:
                table = classification.confusion_table(np.rint(counts).astype(np.int64), labels.names)
                confusions[self._names[side], self._names[1 - side]] = table
        self._record(names[0], hits, share=True)
        self.result.record(names[1], min(macro))
        if not prefix:
            self.result.record("chance_label_transfer_accuracy", sizes.max() / sizes.sum())
            self.result.record("chance_worst_direction_macro_f1", 1 / n_types)
            self.result.tables["confusion"] = pd.concat(confusions, names=["source", "target"])

    def _record(self, name: str, values: np.ndarray, *, share: bool = False) -> None:
        """Record the mean of directions × cells. A cell is one observation, whose two directions are averaged."""
        self._per_cell[name] = values.mean(axis=0)
        for result, cells in zip((self.result, *self.directions), (self._per_cell[name], *values), strict=True):
            result.record(name, _within_0_and_1(self._mean(cells, share=share)))

    def _mean(self, values: np.ndarray, *, share: bool = False) -> Estimate:
        """Average the sample's values, where they are defined. Those of a `share` are mostly 0 or 1."""
        defined = ~np.isnan(values)
        values = values[defined]
        if self._sample.is_complete:
            return intervals.of_share(values.mean(), len(values)) if share else intervals.of_mean(values)
        cells = self._sample.take(defined)
        mean, influence = cells.mean(values)
        error = float(np.linalg.norm(influence)) if self._generalise else cells.error(influence)
        if not share or (cells.is_complete and not self._generalise):
            return intervals.around(mean, error)
        # As many plain trials as would be this precise. A share of 0 or 1 shows no spread, and then the weights tell.
        trials = mean * (1 - mean) / error**2 if 0 < mean < 1 and error else cells.weights.sum() / cells.weights.max()
        return intervals.of_share(mean, trials)

    def _gain(self, name: str, more: str, less: str) -> None:
        if more in self._per_cell:
            self.result.record(name, self._mean(self._per_cell[more] - self._per_cell[less]))

    def _per_label(self, labels: Labels) -> pd.DataFrame:
        shown = ("foscttm", "cca_foscttm", "within_type_foscttm", "cca_within_type_foscttm", "label_transfer_accuracy")
        codes, weights, columns = labels.codes[self._sample.rows] + 1, self._sample.weights, {"n_cells": labels.sizes}
        for name in filter(self._per_cell.__contains__, shown):
            sums, sizes = (
                np.bincount(codes, weights * values, len(labels.names) + 1)[1:]
                for values in (np.nan_to_num(self._per_cell[name]), ~np.isnan(self._per_cell[name]))
            )
            columns[name] = sums / np.where(sizes > 0, sizes, np.nan)
        return pd.DataFrame(columns, pd.Index(labels.names, name="label"))


def _of_all(macro_f1: Jackknifed, counts: np.ndarray, cells: Sample) -> Estimate:
    """Put an interval around a sample's macro-F1 that covers that of all cells.

    Its variance is at least that of half a false call per type: few of the common cells that make these are sampled.
    """
    f1, sizes, heaviest = classification.f1_scores(counts), counts.sum(axis=0) + counts.sum(axis=1), cells.weights.max()
    unseen = np.nanmean((f1 * (heaviest - 1) / (sizes + heaviest)) ** 2) / np.count_nonzero(~np.isnan(f1)) / 2
    return _within_0_and_1(intervals.around(macro_f1.value, max(cells.error(macro_f1.changes), math.sqrt(unseen))))


def _within_0_and_1(estimate: Estimate) -> Estimate:
    return Estimate(estimate.value, max(0.0, estimate.low), min(1.0, estimate.high))
