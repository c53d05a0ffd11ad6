"""`tl.compare`."""

from collections.abc import Mapping

from vae_eval._call import one_call
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.evaluate.comparison import compare as evaluation
from vae_eval.evaluate.comparison.candidates import resolve_candidates
from vae_eval.evaluate.setup.arguments import Seed, resolve
from vae_eval.evaluate.setup.provenance import store_result
from vae_eval.results import Result


@shared_params
@one_call()
def compare(
    adata: Data,
    candidates: Mapping[str, object],
    *,
    label_key: str | None = None,
    batch_key: str | None = None,
    split_key: str | None = None,
    trust_split: bool = False,
    group_key: str | None = None,
    layer: str | None = None,
    key_added: str | None = None,
    rng: Seed = 0,
) -> Result:
    """Compare models and embeddings on the same cells, folds and baselines, with paired intervals.

    Parameters
    ----------
    adata
        An AnnData or MuData that every model can read.
    candidates
        By name: a trained model, an `obsm` key (or `"X"`), or the result of an earlier run or its key.
    {label_key}
    {batch_key}
    split_key, group_key
        As in :func:`vae_eval.tl.probe`. Likelihoods are taken on the cells that all the models held out.
    {trust_split}
    {layer}
    {key_added}
    {rng}

    Returns
    -------
    The result, also stored in `adata.uns["vae_eval"]`. Its `table` has a row for each name and a column for each
    score, with the `gap` to the best in the first score and the `standing` that follows from it. `per_score` has
    those for every score, `pairs` every difference, and `per_class` each label's F1.

    Examples
    --------
    >>> result = ve.tl.compare(adata, {{"CVAE": model, "counts": "X"}}, batch_key="batch")
    >>> ranking = result.table[["macro_f1", "standing"]]
    """
    setup = resolve(adata, layer=layer, split_key=split_key, trust_split=trust_split, key_added=key_added, rng=rng)
    for key in filter(None, (label_key, batch_key, group_key)):
        setup.cache.labels(key)  # raise on a bad column before any model runs
    setup, resolved = resolve_candidates(setup, candidates, label_key=label_key, batch_key=batch_key)
    return store_result(setup, evaluation.compare(setup, resolved, group_key=group_key))
