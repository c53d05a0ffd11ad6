"""`tl.mixing`."""

from vae_eval._call import one_call
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data, column_of, set_obs
from vae_eval.data.names import listing
from vae_eval.evaluate.integration import mixing as evaluation
from vae_eval.evaluate.setup.arguments import Seed, resolve
from vae_eval.evaluate.setup.provenance import store_result
from vae_eval.metrics.stats.sampling import SampleSize
from vae_eval.results import Result, store

_COLUMNS = ("kbet_pvalue", "local_silhouette", "lisi")


@shared_params
@one_call()
def mixing(
    adata: Data,
    model: object = None,
    *,
    batch_key: str | None = None,
    label_key: str | None = None,
    use_rep: str | None = None,
    layer: str | None = None,
    k: int = 100,
    alpha: float = 0.01,
    sample_size: SampleSize = "auto",
    key_added: str | None = None,
    rng: Seed = 0,
) -> Result:
    """Measure how well batches mix, overall and within cell types, compared with PCA and shuffled batches.

    Parameters
    ----------
    adata
        The data. They need not be counts.
    {model}
    batch_key
        The `obs` column whose groups should mix: batches, or any condition. By default the model's, or `"batch"`.
    {label_key}
    {use_rep}
    {layer}
    k
        The neighbours of each cell, itself not counted, for kBET and the local silhouette.
    alpha
        The level of kBET's chi-square test.
    sample_size
        How many cells are scored against all cells. `"auto"` is exact up to 250,000 cells and takes a weighted
        sample of about 20,000 beyond. `"all"` is always exact.
    {key_added}
    {rng}

    Returns
    -------
    The result, also stored in `adata.uns["vae_eval"]`. Its scores are `kbet_rejection` (lower is better),
    `local_silhouette` (nearer 0) and `ilisi` (higher), and with labels `mean_kbet_rejection`,
    `mean_local_silhouette`, `within_label_mixing` and `label_conservation` (both higher). Without labels,
    `within_label_mixing` is taken within populations that the batches share. References have the
    prefixes `pca_` and `shuffled_`. Its tables are `per_batch` and `per_label`.

    Values for colouring a plot go to `adata.obs`, as `mixing_kbet_pvalue`, `mixing_local_silhouette` and
    `mixing_lisi`, with `key_added` in place of `mixing` if given. They replace those of an earlier call, and
    a column of yours with such a name is refused.

    Examples
    --------
    >>> result = ve.tl.mixing(adata, model, batch_key="batch", label_key="cell_type")
    >>> "mixing_lisi" in adata.obs
    True
    """
    setup = resolve(
        adata,
        model,
        use_rep=use_rep,
        layer=layer,
        label_key=label_key,
        batch_key=batch_key,
        key_added=key_added,
        rng=rng,
    )
    _refuse_others_columns(adata, key_added or "mixing")
    why = evaluation.NO_LABELS if setup.labels is None else ""
    result = evaluation.mixing(setup, k=k, alpha=alpha, sample_size=sample_size, per_cell=True, in_populations=why)
    per_cell = result.tables.pop("per_cell")
    stored = store_result(setup, result)
    for name, column in per_cell.items():
        set_obs(adata, f"{key_added or result.tool}_{name}", column.to_numpy())
    return stored


def _refuse_others_columns(adata: Data, key: str) -> None:
    """Refuse to replace columns, unless the stored result or the full set of them shows that this tool wrote them."""
    taken = [column for name in _COLUMNS if (column := f"{key}_{name}") in adata.obs]
    ran_before = len(taken) == len(_COLUMNS) or store.entries(adata).get(key, {}).get("tool") == "mixing"
    if others := [column for column in taken if not ran_before or column_of(adata.obs, column).dtype.kind != "f"]:
        raise ValueError(
            f"obs has {listing(others)}, which tl.mixing did not write and would replace. "
            "Rename that, or pass another key_added."
        )
