"""The ten default metrics of scib-metrics' Benchmarker (Luecken et al. 2022), and its three aggregates."""

import functools
import math

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from vae_eval.data.names import listing
from vae_eval.kernels import threads
from vae_eval.kernels.neighbors import Neighbors
from vae_eval.metrics.integration import label_kbet, neighborhoods
from vae_eval.metrics.integration.cells import EmbeddedCells, Undefined, why_collapsed
from vae_eval.metrics.integration.label_kbet import LabelKbet
from vae_eval.metrics.integration.silhouettes import cosine_silhouettes, silhouettes
from vae_eval.metrics.labels.agreement import ari, nmi
from vae_eval.metrics.labels.kmeans import typical_kmeans
from vae_eval.metrics.linalg.graph import directed_graph
from vae_eval.metrics.stats.groups import explained_variance, group_means
from vae_eval.metrics.stats.intervals import Z_95, around
from vae_eval.metrics.stats.sampling import Sample, complete_sample, quantiles
from vae_eval.results import Estimate, Result
from vae_eval.results.scores import SCIB, SCIB_BATCH, SCIB_BIO, SCIB_BIO_WEIGHT

BIO = tuple(SCIB_BIO)
BATCH = tuple(SCIB_BATCH)
CONNECTIVITY_NEIGHBOURS = 14

# Metrics that share work take turns, and the groups run side by side. Those that keep few threads busy, as the
# diffusion maps of large labels do, each run beside one that can use all the rest.
_BESIDE_THE_SEARCH = (("kmeans_nmi", "kmeans_ari"), ("bras",), ("pcr_comparison",))
_AFTER_THE_SEARCH = (
    ("kbet_per_label",),
    ("graph_connectivity",),
    ("clisi", "ilisi"),
    ("isolated_labels", "silhouette_label"),
)
_KBET_MIN_CELLS = 2 * (label_kbet.SMALLEST_K + 1)
_FAR_ORIGIN = 10
_SAMPLE_PARTS = 10
_T_95 = 2.262  # Student's 97.5% point with 9 degrees of freedom


def scib_scores(suite: Suite, result: Result) -> None:
    """Record the whole suite in `result`."""
    cells, known = suite.cells, set(suite.notes)
    scores: dict[str, Estimate | str] = {}

    def attempt(names: tuple[str, ...]) -> None:
        for name in names:
            try:
                scores[name] = getattr(suite, name)()
            except Undefined as reason:
                scores[name] = str(reason)

    threads.side_by_side(suite.search, *(functools.partial(attempt, names) for names in _BESIDE_THE_SEARCH))
    threads.run(attempt, _AFTER_THE_SEARCH)
    for key in sorted(suite.notes.keys() - known):  # the threads finish in any order
        suite.notes[key] = suite.notes.pop(key)
    for name in (*BIO, *BATCH):
        if isinstance(score := scores[name], str):
            result.undefined([name], score)
        else:
            result.record(name, score)
    _aggregate(cells, result)
    result.show(SCIB)
    for name, value in sorted(suite.shuffled.items()):
        result.record(f"shuffled_{name}", value)
    index = pd.Index(cells.labels.names, name="label")
    columns = {name: suite.per_label[name] for name in ("n_batches", *BIO, *BATCH) if name in suite.per_label}
    result.tables["per_label"] = pd.DataFrame({"n_cells": cells.labels.sizes, **columns}, index)
    index = pd.Index(cells.batches.names, name="batch")
    result.tables["per_batch"] = pd.DataFrame({"n_cells": cells.batches.sizes, **suite.per_batch}, index)


class Suite:
    """The metrics as methods, which share what they compute. Each returns its score or raises `Undefined`.

    Along the way they fill `per_label`, `per_batch`, `notes` and `shuffled`: the batch scores with the batches
    shuffled, within labels for a score that is taken within labels. `unintegrated` is the cells before integration,
    or why there are none. Silhouettes and LISI are taken on `sample`, by default all cells.
    """

    def __init__(
        self,
        cells: EmbeddedCells,
        rng: np.random.Generator,
        unintegrated: np.ndarray | str,
        notes: dict[str, str],
        sample: Sample | None = None,
    ) -> None:
        self.cells, self.unintegrated, self.notes = cells, unintegrated, notes
        self.sample = sample or complete_sample(len(cells))
        self._codes = cells.labels.codes[self.sample.rows]
        self.clustering_rng, shuffling_rng = rng.spawn(2)
        self.permutation_keys = shuffling_rng.random((1, len(cells)))
        self.per_label: dict[str, np.ndarray] = {}
        self.per_batch: dict[str, np.ndarray] = {}
        self.shuffled: dict[str, float] = {}

    def search(self) -> None:
        """Find the neighbours that several metrics share, if there are any to find."""
        if not self.cells.skip_reason:
            _ = self._connectivity_graph if len(self.cells.labels.names) else self._graph

    def silhouette_label(self) -> Estimate:
        """Average the label silhouette over cells, on a scale of 0 to 1."""
        return self._over_cells(self._silhouettes, self.cells.labels.sizes)

    def isolated_labels(self) -> Estimate:
        """Average the label silhouette over the labels that lie in the fewest batches."""
        return self._over_cells(self._silhouettes, self._n_batches == self._n_batches.min())

    def kmeans_nmi(self) -> Estimate:
        """Compare the labels with as many k-means clusters, by mutual information."""
        return Estimate(nmi(self.cells.labels.codes, self._clusters))

    def kmeans_ari(self) -> Estimate:
        """Compare the labels with as many k-means clusters, by pairs of cells."""
        return Estimate(ari(self.cells.labels.codes, self._clusters))

    def clisi(self) -> Estimate:
        """Rescale the median number of labels around a cell, so that a single one gives 1."""
        self.cells.require(labels=2)
        return self._median(1 - neighborhoods.rescaled_lisi(self._lisi[0], len(self.cells.labels.names)))

    def ilisi(self) -> Estimate:
        """Rescale the median number of batches around a cell, so that a single one gives 0."""
        self.cells.require(batches=True)
        real, shuffled = map(self._median, neighborhoods.rescaled_lisi(self._lisi[1:], len(self.cells.batches.names)))
        self.shuffled["ilisi"] = shuffled.value
        return real

    def bras(self) -> Estimate:
        """Average, within labels and then over them, 1 minus the size of the batch silhouette by cosine distance."""
        self.cells.require(batches=True, labels=1)
        points = self.cells.points
        if np.linalg.norm(points.mean(axis=0, dtype=float)) > _FAR_ORIGIN * math.sqrt(points.var(0, float).sum()):
            self.notes["origin"] = (
                "The embedding lies far from the origin. BRAS uses cosine distances, so it changes with such an "
                "offset: centre the embedding before comparing its BRAS with another's."
            )

        def score(rows: np.ndarray) -> list[float]:
            rows = rows[points[rows].any(axis=1)]  # a cell at the origin has no direction
            directions = points[rows].astype(np.float64)
            directions /= np.linalg.norm(directions, axis=1, keepdims=True)
            present = np.count_nonzero(np.bincount(self.cells.batches.codes[rows]))
            if not 1 < present < len(rows) or np.ptp(directions, axis=0).max() < 1e-12:
                return [math.nan] * 2
            return [1 - np.abs(cosine_silhouettes(directions, codes)).mean() for codes in self._batches(rows)]

        scores = np.array(threads.run(score, self.cells.members, "bras"))
        return self._over_labels("bras", scores, "a single batch, one cell per batch, or a single direction")

    def kbet_per_label(self) -> Estimate:
        """Average over labels the share of cells whose diffusion neighbourhood in the label passes kBET."""
        self.cells.require(batches=True, labels=1)
        value = self._over_labels("kbet_per_label", self._kbet.passing, "a single batch, or under 12 cells")
        self._check_kbet_power()
        return value

    def graph_connectivity(self) -> Estimate:
        """Average over labels the share of a label's cells in its largest strongly connected component."""
        self.cells.require(labels=1)
        if len(self.cells) <= CONNECTIVITY_NEIGHBOURS + 1:
            raise Undefined(f"With {len(self.cells)} cells, every cell is linked to every other.")
        return Estimate(self.per_label.setdefault("graph_connectivity", self._components[:, 0]).mean())

    def pcr_comparison(self) -> Estimate:
        """Return the part of the batches' share of the variance that integration removed."""
        self.cells.require(batches=True)
        if isinstance(self.unintegrated, str):
            raise Undefined(self.unintegrated)
        if why_collapsed(self.unintegrated):
            raise Undefined("Most cells share their unintegrated coordinates, so there is nothing to compare with.")
        codes = self.cells.batches.codes
        before, after = explained_variance(self.unintegrated, codes), explained_variance(self.cells.points, codes)
        if before < 1e-12:
            raise Undefined("The batches explain none of the unintegrated variance, so there was none to remove.")
        return Estimate(max(0.0, 1 - after / before))

    @functools.cached_property
    def _graph(self) -> Neighbors:
        """The exact neighbours of the sample's cells."""
        return self.cells.neighbors_of(self.sample.rows, min(neighborhoods.LISI_NEIGHBOURS, len(self.cells) - 1))

    @functools.cached_property
    def _connectivity_graph(self) -> Neighbors:
        """The graph of all cells on which connectivity is taken."""
        return self._graph.first(CONNECTIVITY_NEIGHBOURS)

    @functools.cached_property
    def _components(self) -> np.ndarray:
        """Per label: the shares of its cells in its largest and second largest strongly connected components."""
        indices = self._connectivity_graph.indices
        codes = self.cells.labels.codes
        graph = directed_graph(indices, codes[indices] == codes[:, None])
        components = connected_components(graph, connection="strong")[1]
        by_label = (np.append(0, np.unique(components[rows], return_counts=True)[1]) for rows in self.cells.members)
        return np.array([np.sort(sizes)[:-3:-1] / sizes.sum() for sizes in by_label])

    @functools.cached_property
    def _kbet(self) -> LabelKbet:
        return LabelKbet(self.cells, self._graph, self._batches)

    @functools.cached_property
    def _lisi(self) -> np.ndarray:
        """Per cell of the sample: the effective number of labels, of batches, and of shuffled batches."""
        labellings = [np.maximum(self.cells.labels.codes, 0), *self._batches(np.arange(len(self.cells)))]
        return neighborhoods.default_lisi(self._graph, labellings, self.notes)

    @functools.cached_property
    def _n_batches(self) -> np.ndarray:
        counts = [len(np.unique(self.cells.batches.codes[rows])) for rows in self.cells.members]
        return self.per_label.setdefault("n_batches", np.array(counts))

    @functools.cached_property
    def _silhouettes(self) -> np.ndarray:
        self.cells.require(labels=2)
        values = (silhouettes(self.cells.points, self.cells.members, self.sample.rows) + 1) / 2
        self.per_label["silhouette_label"] = self._label_means(values)
        return values

    @functools.cached_property
    def _clusters(self) -> np.ndarray:
        self.cells.require(labels=2)
        return typical_kmeans(self.cells.points, self.cells.labels.codes, self.clustering_rng)

    def _label_means(self, values: np.ndarray) -> np.ndarray:
        return group_means(self._codes, values, self.sample.weights, len(self.cells.members))

    def _over_cells(self, values: np.ndarray, shares: np.ndarray) -> Estimate:
        """Average the sample's values within labels, and then over labels in these proportions."""
        means = self._label_means(values)
        weights = self.sample.weights
        value = np.average(means, weights=shares)
        if self.sample.is_complete:
            return Estimate(value)
        per_cell = (shares / shares.sum() / np.bincount(self._codes, weights))[self._codes]
        return around(value, self.sample.error((values - means[self._codes]) * per_cell * weights))

    def _median(self, values: np.ndarray) -> Estimate:
        """Take the sample's weighted median, with Woodruff's (1952) interval if it is incomplete."""
        weights = self.sample.weights
        margin = Z_95 * self.sample.error(weights / weights.sum() / 2)
        levels = [0.5] if self.sample.is_complete else [0.5, 0.5 - margin, 0.5 + margin]
        return Estimate(*quantiles(values, weights, levels))

    def _check_kbet_power(self) -> None:
        """Note small labels and small batches that flatter `kbet_per_label`, and refuse it if all labels are small."""
        scored = ~np.isnan(self.per_label["kbet_per_label"])
        weak = scored & (self.cells.labels.sizes < _KBET_MIN_CELLS)
        why = f"under {_KBET_MIN_CELLS} cells, where a neighbourhood holds most of the label and can hardly fail"
        if weak.sum() == scored.sum():
            del self.per_label["kbet_per_label"], self.shuffled["kbet_per_label"]
            raise Undefined(f"kbet_per_label is undefined, since every label in several batches has {why}.")
        if weak.any():
            self.notes["kbet_per_label_small"] = (
                f"kbet_per_label is flattered by labels of {why}: {listing(self.cells.labels.names[weak])}."
            )
        rejected, weights = self._kbet.rejected, self._kbet.weights * scored[self.cells.labels.codes]
        rates = group_means(self.cells.batches.codes, rejected, weights, len(self.cells.batches.names))
        self.per_batch["kbet_per_label"] = 1 - rates
        if note := self.cells.imbalance_note("kbet_per_label", np.average(rejected, weights=weights), rates):
            self.notes["small_batches"] = note

    def _batches(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return the batches of these cells, as they are and shuffled among them."""
        return self.cells.batch_permutations(rows, self.permutation_keys)

    def _over_labels(self, name: str, scores: np.ndarray, skip_reason: str) -> Estimate:
        """Average a score, and its value with shuffled batches, over the labels that have one."""
        self.per_label[name] = scores[:, 0]
        skipped = np.isnan(scores[:, 0])
        if skipped.all():
            raise Undefined(f"{name} is undefined, since every label has {skip_reason}.")
        if skipped.any():
            self.notes[f"{name}_skipped"] = (
                f"{name} skipped {skipped.sum()} of {len(skipped)} labels, which have {skip_reason}: "
                f"{listing(self.cells.labels.names[skipped])}."
            )
        value, self.shuffled[name] = scores[~skipped].mean(axis=0)
        return Estimate(value)


def allow_for_sampled_axes(cells: EmbeddedCells, unintegrated: np.ndarray, n_fitted: int, result: Result) -> None:
    """Give an interval to each score that rests on a PCA whose axes were fitted on the first `n_fitted` cells.

    The batches' share of the variance is allowed to be off by as much as it differs in those cells alone, which
    shows their overfitting, and by its sampling error there.
    """
    value = result.scores["pcr_comparison"]
    codes = cells.batches.codes
    if math.isnan(value):
        return
    low, high = 0.0, 1.0
    if n_fitted >= 2 * _SAMPLE_PARTS:
        before, after = explained_variance(unintegrated, codes), explained_variance(cells.points, codes)
        parts = [
            explained_variance(unintegrated[p], codes[p]) for p in np.array_split(np.arange(n_fitted), _SAMPLE_PARTS)
        ]
        error = np.std(parts, ddof=1) * math.sqrt((1 - n_fitted / len(cells)) / _SAMPLE_PARTS)
        margin = abs(explained_variance(unintegrated[:n_fitted], codes[:n_fitted]) - before) + _T_95 * error
        low, high = (max(0.0, 1 - after / max(before + side * margin, 1e-12)) for side in (-1, 1))
    result.estimates["pcr_comparison"] = Estimate(value, low, high)
    _aggregate(cells, result)
    result.show(SCIB)


def _aggregate(cells: EmbeddedCells, result: Result) -> None:
    """Record the three means. Where parts have intervals, the means of their ends allow for any correlation."""
    table = result.intervals
    for name, parts in (("bio_conservation", BIO), ("batch_correction", BATCH), ("total", (*BIO, *BATCH))):
        values = table.to_numpy()[table.index.get_indexer(pd.Index(parts))]
        missing = [part for part, value in zip(parts, values[:, 0], strict=True) if math.isnan(value)]
        values = values[:, :1] if np.isnan(values[:, 1]).all() else np.where(np.isnan(values), values[:, :1], values)
        weights = [SCIB_BIO_WEIGHT if part in BIO else 1 - SCIB_BIO_WEIGHT for part in parts]
        why = (
            cells.skip_reason
            or f"{name} is undefined without {listing(missing)}: a mean of the rest would not compare."
        )
        result.record(name, Estimate(*np.average(values, axis=0, weights=weights)), or_else=why)
