"""Every alignment score of one pair of modalities."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from vae_eval.data.labels import Labels
from vae_eval.metrics import alignment, classification, intervals
from vae_eval.metrics.alignment import Metric, Ranks
from vae_eval.metrics.jackknife import classification_scores
from vae_eval.results import Estimate, Result
from vae_eval.results.objects import Direction

_CURVE_POINTS = 40
_BASELINE_TRANSFERS = 3_000
_NO_LABELS = "There are no cell types to transfer, so mixing may hide mismatched types. Pass label_key."


@dataclass(frozen=True)
class Options:
    """The distance, and the number of neighbours that each score takes."""

    metric: Metric = "euclidean"
    recall_ks: tuple[int, ...] = (1, 10, 50)
    k_mixing: int = 20
    k_entropy: int = 30
    k_transfer: int = 15

    @property
    def scores(self) -> dict[str, Direction]:
        """The main scores, and the direction in which each is better."""
        return {
            "foscttm": "lower",
            **{f"recall_at_{k}": "higher" for k in self.recall_ks},
            "within_type_foscttm": "lower",
            **{f"within_type_recall_at_{k}": "higher" for k in self.recall_ks},
            "modality_mixing": "",
            "modality_entropy": "higher",
            "label_transfer_accuracy": "higher",
            "worst_direction_macro_f1": "higher",
        }


class Pairing:
    """Scores two embeddings of the same cells, which come in a random order.

    `result` gathers the scores and tables of the pair, and `directions` the scores from each side.
    """

    def __init__(self, names: tuple[str, str], labels: Labels | None, options: Options) -> None:
        self.result, self.directions = Result("align"), (Result("align"), Result("align"))
        self._names, self._labels, self._options = names, labels, options
        self._per_cell: dict[str, np.ndarray] = {}
        self._curve: dict[str, np.ndarray] = {}

    def score(self, first: np.ndarray, second: np.ndarray, baseline: list[np.ndarray] | str) -> None:
        """Score the embeddings beside the `baseline`'s, or record the reason given for having none."""
        metric, embeddings = self._options.metric, zip(self._names, (first, second), strict=True)
        points = alignment.coordinates(first, second, metric)
        self._match("", points)
        self._transfer("", points)
        collapsed = [name for name, z in embeddings if alignment.is_collapsed(z, metric)]
        if collapsed:
            reason = f"The embedding of {' and '.join(map(repr, collapsed))} has collapsed: all cells lie on one point."
            self.result.undefined(["modality_mixing", "modality_entropy"], reason)
        else:
            self._mix(points)
            self._remark_on_fusion(points)
        if isinstance(baseline, str):
            self.result.undefined(["cca_foscttm", "foscttm_gain"], baseline)
        else:
            points = alignment.coordinates(baseline[0], baseline[1], metric)
            self._match("cca_", points)
            self._transfer("cca_", points)
            self._gain("foscttm_gain", "cca_foscttm", "foscttm")
            self._gain("label_transfer_gain", "label_transfer_accuracy", "cca_label_transfer_accuracy")
        self.result.tables["recall_curve"] = pd.DataFrame(self._curve).set_index("k")
        if self._labels is not None:
            self.result.tables["per_label"] = self._per_label(self._labels)

    def _remark_on_fusion(self, points: list[np.ndarray]) -> None:
        n, same = len(points[0]), alignment.count_coincident(points[0], points[1])
        if 2 * same > n:
            self.result.notes["fused"] = (
                f"{same:,} of {n:,} cells lie on their partner in {self._names[0]!r} and {self._names[1]!r}. "
                "If these are copies of one fused embedding, the scores say nothing about the model."
            )

    def _match(self, prefix: str, points: list[np.ndarray]) -> None:
        n, codes = len(points[0]), None if self._labels is None else self._labels.codes
        everyone, own_type = alignment.partner_ranks(points[0], points[1], codes)
        self._rank_scores(prefix, everyone, f"There are only {n:,} paired cells")
        if self._labels is not None:
            self._rank_scores(f"{prefix}within_type_", own_type, "No cell type has enough paired cells")
        ks = np.unique([*np.geomspace(1, n - 1, _CURVE_POINTS).round(), *self._options.recall_ks]).astype(int)
        ks = ks[ks < n]
        self._curve |= {"k": ks, "chance": ks / n, f"{prefix}recall": np.array([everyone.recall(k).mean() for k in ks])}

    def _rank_scores(self, prefix: str, ranks: Ranks, too_few: str) -> None:
        scores = [("foscttm", ranks.foscttm, 0.5)]
        scores += [(f"recall_at_{k}", ranks.recall(k), k / (ranks.rivals + 1)) for k in self._options.recall_ks]
        for name, values, chance in scores:
            defined = ~np.isnan(values[0])
            if not defined.any():
                self.result.undefined([prefix + name], f"{too_few}, so any embedding would reach a perfect {name}.")
                continue
            self._record(prefix + name, values, share=name != "foscttm")
            if not prefix.startswith("cca_"):
                self.result.record(f"chance_{prefix}{name}", np.broadcast_to(chance, defined.shape)[defined].mean())

    def _mix(self, points: list[np.ndarray]) -> None:
        n, ks = len(points[0]), {"modality_mixing": self._options.k_mixing, "modality_entropy": self._options.k_entropy}
        usable = {name: k for name, k in ks.items() if k < n}
        for name in ks.keys() - usable.keys():
            reason = f"With {n} paired cells, {ks[name]} neighbours span both modalities however far apart they lie."
            self.result.undefined([name], reason)
        if not usable:
            return
        foreign = alignment.foreign_neighbors(points[0], points[1], max(usable.values()))
        for name, k in usable.items():
            share = foreign[:, :, :k].mean(axis=2).T
            mixing = name == "modality_mixing"
            self._record(name, share if mixing else alignment.mixing_entropy(share))
            balanced = alignment.balanced_mixing(n) if mixing else alignment.balanced_entropy(n, k)
            self.result.record(f"balanced_{name}", balanced)

    def _transfer(self, prefix: str, points: list[np.ndarray]) -> None:
        labels, k = self._labels, self._options.k_transfer
        names = [f"{prefix}label_transfer_accuracy", f"{prefix}worst_direction_macro_f1"]
        if labels is None:
            within = [f"{prefix}{name}" for name in self._options.scores if name.startswith("within_type")]
            return self.result.undefined(names + within, _NO_LABELS)
        known, n_types = labels.codes >= 0, len(labels.names)
        if n_types < 2 or known.sum() <= k:
            reason = f"Label transfer needs two cell types, and more than {k} paired cells with a label."
            return self.result.undefined(names, reason)
        # The baseline is only a reference, so it is tried on a sample of the cells, though all of them vote.
        asked = np.flatnonzero(known)[: _BASELINE_TRANSFERS if prefix else None]
        votes, truth, hits, macro = labels.codes[known], labels.codes[asked], np.full((2, len(known)), np.nan), []
        confusions = {}
        for side, direction in enumerate(self.directions):
            predicted = alignment.transfer_labels(points[side][known], votes, points[1 - side][asked], k)
            hits[side, asked] = predicted == truth
            counts = classification.confusion(truth, predicted, n_types)
            macro.append(classification_scores(truth, predicted, n_types)["macro_f1"].estimate(lowest=0))
            direction.record(f"{prefix}macro_f1", macro[-1])
            confusions[self._names[side], self._names[1 - side]] = classification.confusion_table(counts, labels.names)
        self._record(names[0], hits, share=True)
        self.result.record(names[1], min(macro))
        if not prefix:
            self.result.record("chance_label_transfer_accuracy", labels.sizes.max() / len(truth))
            self.result.record("chance_worst_direction_macro_f1", 1 / n_types)
            self.result.tables["confusion"] = pd.concat(confusions, names=["source", "target"])

    def _record(self, name: str, values: np.ndarray, *, share: bool = False) -> None:
        """Record the mean of directions × cells. A cell is one observation, whose two directions are averaged."""
        self._per_cell[name] = values.mean(axis=0)
        for result, cells in zip((self.result, *self.directions), (self._per_cell[name], *values), strict=True):
            result.record(name, _mean(cells, share))

    def _gain(self, name: str, more: str, less: str) -> None:
        if more in self._per_cell:
            gains = self._per_cell[more] - self._per_cell[less]
            self.result.record(name, intervals.of_mean(gains[~np.isnan(gains)]))

    def _per_label(self, labels: Labels) -> pd.DataFrame:
        shown = ("foscttm", "cca_foscttm", "within_type_foscttm", "cca_within_type_foscttm", "label_transfer_accuracy")
        cells = pd.DataFrame({name: self._per_cell[name] for name in shown if name in self._per_cell})
        means = cells.groupby(labels.codes).mean().drop(index=-1, errors="ignore")
        means.insert(0, "n_cells", labels.sizes)
        return means.set_axis(pd.Index(labels.names, name="label"))


def _mean(values: np.ndarray, share: bool) -> Estimate:
    values = values[~np.isnan(values)]
    value, low, high = intervals.of_share(values.mean(), len(values)) if share else intervals.of_mean(values)
    return Estimate(value, max(0.0, low), min(1.0, high))
