"""Match a data set to a model by name, check its values, and serve it in batches."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from vae_eval._on_disk import column_of, loaded
from vae_eval._progress import track
from vae_eval.data.labels import BATCH_COLUMNS, customary_columns, encode
from vae_eval.data.names import listing, lookup, modality_rows, obs_column, positions
from vae_eval.data.panels import Panels, find_panels
from vae_eval.data.scale import DESCRIPTIONS, LARGEST_LOG, Scale, scale_of
from vae_eval.data.storage.matrix import Block, Matrix, dense, table_values
from vae_eval.kernels import threads
from vae_eval.models.interface import Adapter, Batch, Covariate, Modality, NotFiniteError
from vae_eval.models.likelihood import ALL, Features, Kind
from vae_eval.models.matrix_stats import MatrixStats, matrix_stats

_SCALE_SAMPLE = 500
_BATCH_SAMPLE = 50
_FEWEST_OF_A_SCALE = 10
_MOST_BATCHES = 200
_DISTINCTIVE_VALUES = 20
_DISTINCTIVE_FEATURES = 200


class Inputs:
    """A data set as one model reads it. Nothing is written to `data`.

    By modality, `matrices` have the rows of `data.obs`, with zeros for absent cells, and `stored` their own rows.
    """

    def __init__(self, model: Adapter, data: Any) -> None:
        self.model, self.data = model, data
        self.stored = {modality.name: _matrix(data, modality) for modality in model.modalities}
        self._modality_rows = {m.name: modality_rows(data, m.mod) for m in model.modalities if m.mod is not None}
        self.matrices = self.stored | {name: self.stored[name].take(rows) for name, rows in self._modality_rows.items()}
        self._scales: dict[str, Scale] = {}

    @functools.cached_property
    def covariates(self) -> dict[str, np.ndarray]:
        """What the model takes for each of its `obs` columns, one row per cell. See `readable`."""
        return {key: values for key, (values, _, _) in self._translated.items()}

    @functools.cached_property
    def readable(self) -> np.ndarray:
        """Mark the cells whose covariates the model knows. Those of a held-out condition may be in the data, unread."""
        return np.all([np.ones(self.data.n_obs, bool), *(known for _, known, _ in self._translated.values())], axis=0)

    def require_readable(self, rows: np.ndarray) -> None:
        """Refuse these cells if the model does not know their covariates."""
        for _, known, error in self._translated.values():
            if error is not None and not known[rows].all():
                raise error

    @functools.cached_property
    def kinds(self) -> dict[str, Kind]:
        """The kind of values that the model expects in each modality."""
        declared = {m.name: m.kind for m in self.model.modalities if m.kind is not None}
        if len(declared) == len(self.matrices):
            return declared
        # Ones are valid under every likelihood, whatever the data hold.
        ones = {name: np.ones((2, matrix.shape[1]), np.float32) for name, matrix in self.matrices.items()}
        try:
            with self.model.evaluating():
                batch = self._batch(ones, np.repeat(self.readable.argmax(), 2))
                latents = {name: q.mean for name, q in self.model.encode(batch).items()}
                latents |= {name: q.mean for name, (q, _) in self.model.dependent_latents(latents, batch).items()}
                decoded = self.model.decode(latents, batch)
                for likelihood in decoded.values():
                    likelihood.mean  # noqa: B018  (needed later, so its lack is reported now)
                return {name: likelihood.kind for name, likelihood in decoded.items()} | declared
        except NotImplementedError as error:
            raise TypeError(
                "One of the model's distributions lacks a `mean` or a `support`. Define `mean` for the encoder's and "
                "the decoder's, and `support` for the decoder's: constraints.nonnegative_integer for counts."
            ) from error
        except NotFiniteError:  # reported when real cells meet the same fate
            return {name: declared.get(name, "continuous") for name in self.matrices}

    @functools.cached_property
    def stats(self) -> dict[str, MatrixStats]:
        """One pass over every value, by modality."""
        stats = {name: matrix_stats(matrix) for name, matrix in self.stored.items()}
        return stats | {name: stats[name].take(rows) for name, rows in self._modality_rows.items()}

    @functools.cached_property
    def fingerprints(self) -> np.ndarray:
        """A number per cell that depends on its values alone."""
        return functools.reduce(np.bitwise_xor, (stats.fingerprints for stats in self.stats.values()))

    @functools.cached_property
    def distinctive(self) -> np.ndarray:
        """Mark the cells with too many values for another cell to have the same by chance.

        Centring makes every value differ from zero, so a narrow table of signed values has no such cells.
        """
        wide = [
            stats.lowest >= 0 or self.matrices[name].shape[1] >= _DISTINCTIVE_FEATURES
            for name, stats in self.stats.items()
        ]
        detected = [stats.detected * counted for stats, counted in zip(self.stats.values(), wide, strict=True)]
        return np.sum(detected, axis=0) >= _DISTINCTIVE_VALUES

    def present(self, name: str) -> np.ndarray:
        """Mark the cells that were measured in a modality: those without a single count were not."""
        if self.kinds[name] == "counts" or len(self.matrices) > 1:
            return self.stats[name].detected > 0
        return np.ones(self.data.n_obs, bool)

    @functools.cached_property
    def measured(self) -> np.ndarray:
        """Mark the cells that were measured in any modality."""
        return np.any([self.present(name) for name in self.matrices], axis=0)

    def panels(self, name: str, keys: Iterable[str]) -> Panels | None:
        """Find the features of one of several modalities that some levels of these covariates did not measure."""
        if len(self.matrices) < 2:
            return None
        rows = np.flatnonzero(self.present(name) & self.readable)
        rows = rows[np.argsort(self.stats[name].fingerprints[rows])]
        return find_panels(self.matrices[name], rows, [self.covariates[key] for key in keys])

    @functools.cached_property
    def panel_keys(self) -> tuple[str, ...]:
        """The covariates whose levels differ in the features that they measured."""
        keys = [covariate.key for covariate in self.model.covariates if covariate.categories is not None]
        return tuple(key for key in keys if any(self.panels(name, [key]) for name in self.matrices))

    @functools.cached_property
    def without_gaps(self) -> dict[str, tuple[np.ndarray, Features]]:
        """By modality, as many cells (a mask) and features as leave no value unmeasured."""
        chosen: dict[str, tuple[np.ndarray, Features]] = {}
        for name in self.matrices:
            panels = self.panels(name, self.panel_keys)
            cells, features = panels.widest_common() if panels else (True, ALL)
            chosen[name] = self.present(name) & cells, features
        return chosen

    def scale(self, name: str) -> Scale:
        """Recognise the scale of a modality's values."""
        stats = self.stats[name]
        if stats.lowest < 0 or not stats.fractional:
            return "signed" if stats.lowest < 0 else "counts"
        if name not in self._scales:
            recognised = self._scale_of(name, np.arange(self.data.n_obs), _SCALE_SAMPLE)
            self._scales[name] = "estimates" if recognised == "counts" else recognised
        return self._scales[name]

    @property
    def random_access(self) -> bool:
        """Whether any thread may read any cells at no extra cost, as from dense or CSR arrays in memory."""
        return all(matrix.random_access for matrix in self.matrices.values())

    def side_by_side(self, *steps: Callable[[], Any]) -> list[Any]:
        """Run independent steps that read cells: at once or, where that would cost passes over storage, in turn."""
        if self.random_access:
            return threads.side_by_side(*steps)
        with threads.serial_blas():
            return [step() for step in steps]

    def prefetch(self, *samples: np.ndarray) -> None:
        """Name samples of cells that will be read, so that one pass over data on disk can gather them all."""
        for matrix in self.matrices.values():
            matrix.prefetch(*samples)

    def read(self, name: str, rows: np.ndarray) -> Any:
        """Read cells of one modality, with the model's features in the model's order."""
        return self.matrices[name].read(rows)

    def read_without_gaps(self, name: str, rows: np.ndarray) -> Any:
        """Read cells of one modality, with the features of `without_gaps`."""
        block, features = self.read(name, rows), self.without_gaps[name][1]
        return block if features is ALL else block[:, features]

    def batches(self, rows: np.ndarray, size: int, description: str | None = None) -> Iterator[Batch]:
        """Yield these cells in order, `size` at a time, however the data are stored."""

        def batches() -> Iterator[Batch]:
            for span in self._spans(len(rows), size):
                blocks = {name: self.read(name, rows[span]) for name in self.matrices}
                for part in threads.spans(span.stop - span.start, size):
                    yield self._batch({name: dense(block[part]) for name, block in blocks.items()}, rows[span][part])

        yield from track(batches(), description, -(-len(rows) // size))

    def map_batches[R](
        self, work: Callable[[int, Batch], R], rows: np.ndarray, size: int, description: str | None = None
    ) -> list[R]:
        """Return `work(number, batch)` for each of `batches`, on all threads unless the model needs those itself."""
        if not self.model.thread_safe and self.model.placement["device"].type == "cpu":
            return list(itertools.starmap(work, enumerate(self.batches(rows, size, description))))

        def run(span: slice, read: Callable[[str, slice], Block], description: str | None) -> list[R]:
            def one(part: slice) -> R:
                batch = self._batch({name: dense(read(name, part)) for name in self.matrices}, rows[span][part])
                return work((span.start + part.start) // size, batch)

            return threads.run(one, threads.spans(span.stop - span.start, size), description)

        def read_blocks(span: slice | None) -> dict[str, Block]:
            return {} if span is None else {name: self.read(name, rows[span]) for name in self.matrices}

        def run_blocks(span: slice, blocks: dict[str, Block]) -> list[R]:
            return run(span, lambda name, part: blocks[name][part], None)

        if self.random_access:
            return run(slice(0, len(rows)), lambda name, part: self.read(name, rows[part]), description)
        spans, results = self._spans(len(rows), size), []
        blocks = read_blocks(spans[0] if spans else None)
        for span, following in track(itertools.zip_longest(spans, spans[1:]), description, len(spans)):
            # One thread reads ahead, and then joins the others.
            steps = functools.partial(read_blocks, following), functools.partial(run_blocks, span, blocks)
            blocks, done = threads.side_by_side(*steps)
            results += done
        return results

    def check(self, training: Inputs | None) -> None:
        """Refuse values that the model cannot have been meant for. `training` is the data that the model holds."""
        for name, matrix in self.matrices.items():
            broken = ~np.isfinite(self.stats[name].totals)
            if broken.any():
                raise ValueError(
                    f"{matrix.where} has NaN or infinite values in {broken.sum():,} cells "
                    f"({listing(self.data.obs_names[broken])}). Remove those cells or restore their values."
                )
            if not self.present(name).any():
                raise ValueError(f"{matrix.where} is zero in all of the model's features. Pass data with raw counts.")
            self._check_one_scale(name)
            if self.kinds[name] == "continuous":
                continue
            recognised = self.scale(name)
            trained_on_whole = training is not None and not training.stats[name].fractional
            if recognised != "counts" and (recognised != "estimates" or trained_on_whole):
                remedy = self._where_counts_are(name)
                if training is not None and training.scale(name) == recognised:
                    remedy += " If the model was trained on these values, train it again on the counts."
                raise ValueError(
                    f"The model needs raw counts, but {matrix.where} holds {DESCRIPTIONS[recognised]}. {remedy}"
                )

    def _spans(self, n_rows: int, multiple: int) -> list[slice]:
        return max(self.matrices.values(), key=lambda matrix: matrix.source.shape[1]).spans(n_rows, multiple)

    def _sample(self, name: str, rows: np.ndarray, size: int) -> np.ndarray:
        # Picked by fingerprint, so that the order of the cells plays no part.
        return np.sort(rows[np.argsort(~self.stats[name].fingerprints[rows])[:size]])

    def _scale_of(self, name: str, rows: np.ndarray, size: int) -> Scale:
        sample = self.read(name, self._sample(name, rows, size))
        return scale_of(sample, expect_counts=self.kinds[name] != "continuous")

    def _check_one_scale(self, name: str) -> None:
        """Refuse data of which one part holds counts and another log values, as after a careless merge."""
        stats, counts = self.stats[name], self.kinds[name] != "continuous"
        if not stats.fractional or stats.lowest < 0:
            return
        whole = stats.totals == np.rint(stats.totals)
        by_totals = {
            "the cells with whole totals": whole & (stats.detected > 0),
            "the cells with fractional totals": ~whole,
        }
        for groups in itertools.chain(self._batches(), [by_totals]):
            samples = {
                label: self._sample(name, np.flatnonzero(cells), _BATCH_SAMPLE)
                for label, cells in groups.items()
                if cells.sum() >= _FEWEST_OF_A_SCALE
            }
            self.prefetch(*samples.values())
            blocks = {label: self.read(name, rows) for label, rows in samples.items()}
            scales = {label: scale_of(block, expect_counts=counts) for label, block in blocks.items()}
            odd = [label for label, each in scales.items() if each == "log" or (counts and each == "normalised")]
            # A model of continuous values may read small whole numbers, such as indicators, beside logs.
            others = [label for label in scales if label not in odd and (counts or blocks[label].max() > LARGEST_LOG)]
            others = [label for label in others if counts or scales[label] != "estimates"]
            if odd and others:
                raise ValueError(
                    f"{self.matrices[name].where} holds {DESCRIPTIONS[scales[odd[0]]]} in {', '.join(odd[:5])}, but "
                    f"{DESCRIPTIONS[scales[others[0]]]} in {', '.join(others[:5])}. Put all cells on one scale, and "
                    "train again if the model was trained on these values."
                )

    def _batches(self) -> Iterator[dict[str, np.ndarray]]:
        """Yield a mask per level of each categorical covariate, and of each column that is named like a batch."""
        keys = [c.key for c in self.model.covariates if c.categories is not None and c.mod is None]
        for key in dict.fromkeys([*keys, *customary_columns(self.data.obs, BATCH_COLUMNS)]):
            labels = encode(obs_column(self.data, key), most=self.data.n_obs)
            if 1 < len(labels.names) <= _MOST_BATCHES:
                yield {f"{label!r} of obs[{key!r}]": labels.codes == code for code, label in enumerate(labels.names)}

    def _where_counts_are(self, name: str) -> str:
        modality = next(m for m in self.model.modalities if m.name == name)
        owner = self.data if modality.mod is None else self.data[modality.mod]
        sample = np.arange(min(owner.n_obs, _SCALE_SAMPLE))
        for layer in filter(None, owner.layers if modality.obsm is None else ()):
            if scale_of(Matrix.of(owner, layer).read(sample)) == "counts":
                return f"The layer {layer!r} looks like counts: copy it to {self.matrices[name].where}."
        raw = getattr(owner, "raw", None) if modality.obsm is None else None
        if raw is not None and scale_of(Matrix(raw.X, raw.var_names, "raw").read(sample)) == "counts":
            return "adata.raw looks like counts: pass adata.raw.to_adata()."
        return "Put the counts there, as they were before any normalisation."

    @functools.cached_property
    def _translated(self) -> dict[str, tuple[np.ndarray, np.ndarray, ValueError | None]]:
        return {covariate.key: _translate(covariate, self._column(covariate)) for covariate in self.model.covariates}

    def _column(self, covariate: Covariate) -> pd.Series:
        if covariate.mod is None:
            return obs_column(self.data, covariate.key, "adata.obs, where the model needs it")
        obs = self.data[covariate.mod].obs
        lookup(obs, covariate.key, f"mdata[{covariate.mod!r}].obs, where the model needs it")
        return column_of(obs, covariate.key).reindex(self.data.obs_names)

    def _batch(self, values: dict[str, np.ndarray], rows: np.ndarray) -> Batch:
        self.require_readable(rows)
        covariates = {key: column[rows] for key, column in self.covariates.items()}
        return replace(batch_of(self.model, values, covariates), data=self.data, rows=rows)


class Rows(NamedTuple):
    """Some cells of the data under test, or of the data that the model holds."""

    inputs: Inputs
    rows: np.ndarray


def batch_of(model: Adapter, values: Mapping[str, np.ndarray], covariates: Mapping[str, np.ndarray]) -> Batch:
    """Put some cells on the model's device."""
    placement = model.placement

    def tensor(numbers: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(numbers)
        return (tensor.to(placement["dtype"]) if numbers.dtype.kind == "f" else tensor).to(placement["device"])

    tensors = {name: tensor(block) for name, block in values.items()}
    library = {name: block.sum(dim=1, keepdim=True) for name, block in tensors.items()}
    return Batch(tensors, library, {key: tensor(column) for key, column in covariates.items()})


def _translate(covariate: Covariate, column: pd.Series) -> tuple[np.ndarray, np.ndarray, ValueError | None]:
    """Return a covariate's values, the cells for which they are real and not a filler, and the error for the rest."""
    try:
        return covariate.values(column), np.ones(len(column), bool), None
    except ValueError as error:
        if pd.api.types.is_float_dtype(column):
            raise
        column = column if pd.api.types.is_numeric_dtype(column) else column.astype("category")
        _, firsts, level = np.unique(encode(column).codes, return_index=True, return_inverse=True)
        known = np.array([_accepts(covariate, column.iloc[[row]]) for row in firsts])[level]
        if not known.any():
            raise
        return covariate.values(column.iloc[np.where(known, np.arange(len(column)), known.argmax())]), known, error


def _accepts(covariate: Covariate, column: pd.Series) -> bool:
    try:
        covariate.values(column)
    except ValueError:
        return False
    return True


def _matrix(data: Any, modality: Modality) -> Matrix:
    """Find a modality's values, with the model's features in the model's order."""
    if hasattr(data, "mod") != (modality.mod is not None):
        raise TypeError(
            "This model reads several modalities: pass the MuData."
            if modality.mod is not None
            else f"This model reads one AnnData: pass a modality, such as mdata[{next(iter(data.mod))!r}]."
        )
    owner = "adata" if modality.mod is None else f"mdata[{modality.mod!r}]"
    adata = data if modality.mod is None else lookup(data.mod, modality.mod, "mdata.mod, where the model needs it")
    if modality.obsm is None:
        if modality.layer is not None and modality.layer not in list(adata.layers):
            lookup(adata.layers, modality.layer, f"{owner}.layers, where the model reads its counts")
        matrix = Matrix.of(adata, modality.layer, owner)
    else:
        table, where = lookup(adata.obsm, modality.obsm, f"{owner}.obsm"), f"{owner}.obsm[{modality.obsm!r}]"
        if hasattr(table, "columns"):
            table = loaded(table)
            matrix = Matrix(table_values(table), table.columns.astype(str), where)
        elif table.shape[1] == len(modality.features):
            matrix = Matrix(table, modality.features, where)
        else:
            raise ValueError(f"{where} has {table.shape[1]} columns, but the model reads {len(modality.features)}.")
    return matrix.select(positions(modality.features, matrix.features, "genes or features", matrix.where))
