"""`tl.misfit`."""

from vae_eval._call import one_call
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data, set_obs
from vae_eval.evaluate.misfit import column, evaluation
from vae_eval.evaluate.setup.arguments import Seed, resolve
from vae_eval.evaluate.setup.provenance import store_result
from vae_eval.protocol.misfit import summary
from vae_eval.results import Result


@shared_params
@one_call()
def misfit(
    adata: Data,
    model: object,
    *,
    label_key: str | None = None,
    batch_key: str | None = None,
    split_key: str | None = None,
    key_added: str | None = None,
    rng: Seed = 0,
) -> Result:
    """Find the cells, cell types, batches and genes that the model explains badly.

    A cell's misfit is how far its values lie from their reconstruction, in robust standard deviations above training
    cells of the same depth. Cells that were not trained on are allowed what held-out cells typically lose.
    0 is typical, and above 3 is an outlier.

    Parameters
    ----------
    adata
        An AnnData or MuData with values as the model was trained on them. It may be backed or lazy.
    {model}
    {label_key}
    {batch_key}
    {split_key}
    key_added
        The name of the `obs` column and of the result in `uns["vae_eval"]`, in place of `"misfit"`. A column of that
        name is replaced only if this tool wrote it.
    {rng}

    Returns
    -------
    The result, also stored in `adata.uns["vae_eval"]`. `per_label`, `per_batch` and `per_gene` have a column
    `misfit`, and their worst rows first. Each cell's value goes to `adata.obs["misfit"]`.

    Examples
    --------
    >>> result = ve.tl.misfit(adata, model)
    >>> worst_cells = adata.obs["misfit"].nlargest(10)
    >>> worst_genes = result.per_gene.head(10)
    """
    setup = resolve(
        adata, model, label_key=label_key, batch_key=batch_key, split_key=split_key, key_added=key_added, rng=rng
    )
    key = key_added or "misfit"
    column.require_free(adata, key)
    result, values = evaluation.misfit(setup)
    if finding := summary(result):
        result.notes = {"summary": finding, **result.notes}
    result = store_result(setup, result)
    set_obs(adata, key, values)
    return result
