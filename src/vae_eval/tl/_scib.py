"""`tl.scib`."""

from collections.abc import Iterable, Sequence

from vae_eval._call import one_call
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.data.names import unknown_key
from vae_eval.evaluate.comparison.runs import resolve_runs
from vae_eval.evaluate.comparison.scib import benchmark
from vae_eval.evaluate.integration import scib as evaluation
from vae_eval.evaluate.setup.arguments import Seed, resolve
from vae_eval.evaluate.setup.provenance import store_result
from vae_eval.metrics.stats.sampling import SampleSize
from vae_eval.results import Result


@shared_params
@one_call()
def scib(
    adata: Data,
    model: object = None,
    *,
    batch_key: str | None = None,
    label_key: str | None = None,
    use_rep: str | Sequence[str] | None = None,
    layer: str | None = None,
    unintegrated_rep: str | None = None,
    sample_size: SampleSize = "auto",
    key_added: str | None = None,
    rng: Seed = 0,
) -> Result:
    """Compute the ten default metrics of scib-metrics' `Benchmarker` and its aggregates, exactly or from a sample.

    Parameters
    ----------
    adata
        The data.
    {model}
    {batch_key}
    {label_key}
    use_rep
        An `obsm` key, or `"X"`, to score in place of a model. A list of keys gives one table of them all.
    {layer}
    unintegrated_rep
        An `obsm` key, or `"X"`, with the cells before integration, for `pcr_comparison`. By default 50 principal
        components of all genes, after log-normalising if they are counts.
    sample_size
        How many cells are scored against all. `"auto"` is every cell up to 250,000, and beyond that 20,000, with
        more of any small label or batch. A sample gives intervals for the exact scores. `"all"` is always exact,
        and is refused past two million cells.
    {key_added}
    {rng}

    Returns
    -------
    The result, also stored in `adata.uns["vae_eval"]`. Every score is unscaled, and higher is better.
    `bio_conservation` is the mean of `isolated_labels`, `kmeans_nmi`, `kmeans_ari`, `silhouette_label` and `clisi`;
    `batch_correction` is the mean of `bras`, `ilisi`, `kbet_per_label`, `graph_connectivity` and `pcr_comparison`;
    `total` weighs them 0.6 and 0.4. An aggregate is NaN if any of its parts is. Without labels, only
    `ilisi` and `pcr_comparison` are defined.
    The tables are `per_label` and `per_batch`. For a list of keys the one table is `scib`, with a row for each,
    the highest total first. :func:`vae_eval.pl.scib` draws it.

    Examples
    --------
    >>> total = ve.tl.scib(adata, model, batch_key="batch", label_key="cell_type").scores["total"]
    """
    if use_rep is None or isinstance(use_rep, str):
        setup = resolve(
            adata,
            model,
            use_rep=use_rep,
            layer=layer,
            key_added=key_added,
            rng=rng,
            label_key=label_key,
            batch_key=batch_key,
        )
        return store_result(setup, evaluation.scib(setup, unintegrated_rep=unintegrated_rep, sample_size=sample_size))
    if model is not None:
        raise ValueError("Pass either a model or use_rep. To score both, call ve.tl.compare with suite='scib'.")
    setup = resolve(adata, layer=layer, key_added=key_added, rng=rng)
    if not isinstance(use_rep, Iterable) or not all(isinstance(key, str) for key in use_rep):
        raise TypeError("use_rep must be a key of adata.obsm, or a list of keys. Put an embedding in adata.obsm.")
    for key in (key for key in use_rep if key != "X" and key not in adata.obsm):
        raise unknown_key(key, "adata.obsm", adata.obsm)
    setup, runs = resolve_runs(setup, {key: key for key in use_rep}, label_key=label_key, batch_key=batch_key)
    return store_result(setup, benchmark(setup, runs, unintegrated_rep, sample_size))
