"""Which cells are the query, and which of the reference's it is held against."""

from typing import NamedTuple

import numpy as np

from vae_eval.data.labels import Labels, encode
from vae_eval.data.names import obs_column, unknown_key
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.evaluate.setup.training_cells import in_model_data
from vae_eval.metrics.mapping.matching import FEWEST_REFERENCE_CELLS
from vae_eval.metrics.mapping.novelty import FEWEST_QUERY_CELLS
from vae_eval.metrics.stats.sampling import stratified


class Cells(NamedTuple):
    """Rows of the data, each side in a random order. A reference cell stands for `weights` cells."""

    reference: np.ndarray
    weights: np.ndarray
    query: np.ndarray
    samples: Labels

    @property
    def rows(self) -> np.ndarray:
        """The reference's rows, and then the query's."""
        return np.concatenate([self.reference, self.query])

    def sides(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Divide values of `rows` into the reference's and the query's."""
        return values[: len(self.reference)], values[len(self.reference) :]

    @property
    def shortage(self) -> str:
        """Why these cells are too few to judge a mapping, if they are."""
        if (n_cells := len(self.reference)) < FEWEST_REFERENCE_CELLS:
            return (
                f"The data hold {n_cells or 'no'} reference cells, and at least {FEWEST_REFERENCE_CELLS} are needed: "
                "pass anndata.concat([reference, query])."
            )
        if (n_cells := len(self.query)) < FEWEST_QUERY_CELLS:
            return f"The query has {n_cells} cells, and at least {FEWEST_QUERY_CELLS} are needed."
        return ""


def named_query(key: str | None, value: object) -> tuple[str, object] | None:
    """Pair the arguments `query_key` and `query`."""
    if (key is None) != (value is None):
        raise ValueError("Pass both query_key, an obs column, and query, the value in it that marks the query's cells.")
    return None if key is None else (key, value)


def has_query(setup: Setup) -> bool:
    """Say whether the call names a query, or the model was fitted to one."""
    return setup.query is not None or (setup.model is not None and setup.model.query_batches is not None)


def in_query(setup: Setup) -> np.ndarray:
    """Mark the query's cells: those that the call names, or else those that the model was extended for."""
    if setup.query is not None:
        key, value = setup.query
        groups = setup.cache.labels(key)
        wanted = encode(list(value) if isinstance(value, list | tuple | set | np.ndarray) else [value]).names
        for name in wanted if len(wanted) else [value]:
            if name not in list(groups.names):
                raise ValueError(f"query={unknown_key(name, f'obs[{key!r}]', groups.names).args[0]}")
        return np.isin(groups.codes, np.flatnonzero(np.isin(groups.names, wanted)))
    model = setup.model
    if model is None or model.query_batches is None:
        raise ValueError(
            "Say which cells are the query, as in query_key='study', query='new'. All others are the reference."
        )
    if model.batch_key is None or model.query_batches.empty:
        return in_model_data(setup.cache)
    return obs_column(setup.data, model.batch_key).isin(model.query_batches).to_numpy()


def choose_cells(setup: Setup) -> Cells:
    """Take the query, and a sample of a large reference in which rare types and batches are topped up."""
    query = in_query(setup)
    reference = setup.shuffled(np.flatnonzero(~query & setup.embeddable), Stream.MAPPED_CELLS)
    cap = min(setup.preset.reference_cells, setup.preset.embedding_cells)
    sample = stratified(len(reference), cap, [each.codes[reference] for each in (setup.labels, setup.batches) if each])
    if len(sample) < len(reference):
        setup.sizes["reference cells"] = len(sample)
    rows = setup.sample(
        np.flatnonzero(query & setup.embeddable), setup.preset.embedding_cells, Stream.MAPPED_CELLS, "query cells"
    )
    return Cells(reference[sample.rows], sample.weights, rows, _samples(setup, rows))


def _samples(setup: Setup, rows: np.ndarray) -> Labels:
    """Return the query's batches, or else the values that mark it. Cells without a batch form one more sample."""
    groups = setup.batches or (setup.query and setup.cache.labels(setup.query[0]))
    if not groups:
        return Labels(np.zeros(len(rows), np.int32), np.array(["query"], object))
    groups = groups.take(rows)
    if groups.codes.min(initial=0) >= 0:
        return groups
    return Labels(groups.codes % (len(groups.names) + 1), np.append(groups.names, "no batch"))
