"""`tl.cluster`."""

from typing import Literal

from vae_eval._call import one_call
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.evaluate.labels import cluster as evaluation
from vae_eval.evaluate.labels.cells import require_labels
from vae_eval.evaluate.setup.arguments import Seed, resolve
from vae_eval.evaluate.setup.provenance import store_result
from vae_eval.results import Result


@shared_params
@one_call()
def cluster(
    adata: Data,
    model: object = None,
    *,
    label_key: str | None = None,
    use_rep: str | None = None,
    layer: str | None = None,
    method: Literal["leiden", "kmeans"] = "leiden",
    key_added: str | None = None,
    rng: Seed = 0,
) -> Result:
    """Measure how well clusters of the latent match the labels, compared with clusters of PCA.

    Parameters
    ----------
    adata
        An AnnData or MuData.
    {model}
    {label_key}
    {use_rep}
    {layer}
    method
        `"leiden"` takes, for each embedding, the resolution whose clusters best match the labels.
        `"kmeans"` makes as many clusters as there are labels.
    {key_added}
    {rng}

    Returns
    -------
    The result, also stored in `adata.uns["vae_eval"]`. Its scores include `nmi` and `ari`, those of the stronger
    PCA (`pca_nmi`, `pca_ari`) and the paired differences (`nmi_gain`, `ari_gain`). Its table `per_embedding` holds
    the resolution and the number of clusters.

    Examples
    --------
    >>> ari = ve.tl.cluster(adata, model, label_key="cell_type").scores["ari"]
    """
    setup = resolve(adata, model, use_rep=use_rep, layer=layer, label_key=label_key, key_added=key_added, rng=rng)
    return store_result(setup, evaluation.cluster(require_labels(setup), method=method))
