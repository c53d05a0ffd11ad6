"""`tl.mapping`."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from vae_eval._call import one_call
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data, set_obs
from vae_eval.data.labels import encode
from vae_eval.data.names import obs_column
from vae_eval.evaluate.mapping.cells import choose_cells, named_query
from vae_eval.evaluate.mapping.evaluation import Mapped, map_cells
from vae_eval.evaluate.setup.arguments import Seed, resolve
from vae_eval.evaluate.setup.provenance import store_result
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.kernels.threads import serial_blas
from vae_eval.protocol.judge import Judge
from vae_eval.protocol.mapping import verdict
from vae_eval.results import Verdict


@shared_params
@one_call()
def mapping(
    adata: Data,
    model: object = None,
    *,
    query_key: str | None = None,
    query: object = None,
    label_key: str | None = None,
    batch_key: str | None = None,
    use_rep: str | None = None,
    layer: str | None = None,
    thresholds: Mapping[str, float] | None = None,
    key_added: str | None = None,
    rng: Seed = 0,
) -> Verdict:
    """Decide whether a query can be trusted on a reference, and transfer the reference's labels.

    These columns of `obs` are written for the query's cells:

    - `mapping_novelty`, the distance from anything in the reference, and `mapping_novel`, whether it exceeds 1;
    - `mapping_label`, the label of the nearest reference cells, and its `mapping_confidence`, from 0 to 1.
      A novel cell keeps its nearest label, with a confidence under 0.5.

    Parameters
    ----------
    adata
        An AnnData or MuData with the cells of both the reference and the query.
    {model}
    query_key, query
        An `obs` column, and the value or list of values that marks the query. All other cells are the reference.
        A scArches model knows its query, and needs neither.
    label_key
        The `obs` column of the reference's cell types. Labels of query cells only serve to check the transfer.
    batch_key
        The `obs` column of samples. By default the model's, else one with a usual name such as `batch`.
    {use_rep}
    {layer}
    thresholds
        Thresholds to change, by the names in :func:`vae_eval.protocol.thresholds`.
    {key_added}
    {rng}

    Returns
    -------
    The verdict, also stored in `adata.uns["vae_eval"]`. Its scores include `novel_share`, and with labels on the query
    `accuracy`, `confident_accuracy` and `calibration_error`; those of scANVI's own classifier begin with `classifier_`.
    Its tables include `populations`, `per_sample`, `per_label` and `padded_genes`.

    Examples
    --------
    >>> verdict = ve.tl.mapping(adata, model, query_key="batch", query="batch_1")
    >>> trusted = adata.obs["mapping_confidence"] >= 0.9
    """
    judge = Judge(thresholds)
    setup = resolve(
        adata,
        model,
        use_rep=use_rep,
        layer=layer,
        label_key=label_key,
        batch_key=batch_key,
        query=named_query(query_key, query),
        key_added=key_added,
        rng=rng,
    )
    cells = choose_cells(setup)
    if cells.shortage:
        raise ValueError(cells.shortage)
    with serial_blas():
        mapped = map_cells(setup, cells)
    columns = _columns(setup, cells.query, mapped)
    stored = store_result(setup, verdict(judge, mapped.result))
    for name, values in columns.items():
        set_obs(adata, f"mapping_{name}", values)
    return stored


def _columns(setup: Setup, rows: np.ndarray, mapped: Mapped) -> dict[str, np.ndarray | pd.Categorical]:
    novelty, confidence = np.full((2, setup.data.n_obs), np.nan, np.float32)
    novelty[rows] = mapped.novelty
    codes, categories = np.full(setup.data.n_obs, -1), pd.Index([], dtype=str)
    if mapped.labels is not None and setup.label_key is not None:
        # The user's own categories, so that the two columns can be compared.
        categories = obs_column(setup.data, setup.label_key).astype("category").cat.categories
        texts = encode(categories)
        place = {texts.names[code]: place for place, code in enumerate(texts.codes) if code >= 0}
        codes[rows] = np.array([place[name] for name in mapped.labels.names])[mapped.labels.codes]
        confidence[rows] = mapped.confidence
    label = pd.Categorical.from_codes(codes, categories)
    return {"novelty": novelty, "novel": novelty > 1, "label": label, "confidence": confidence}
