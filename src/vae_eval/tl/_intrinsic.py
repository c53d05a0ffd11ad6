"""`tl.intrinsic`."""

from vae_eval._call import one_call
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.evaluate.intrinsic import evaluation
from vae_eval.evaluate.setup.arguments import Seed, resolve
from vae_eval.evaluate.setup.provenance import store_result
from vae_eval.results import Result


@shared_params
@one_call()
def intrinsic(
    adata: Data,
    model: object,
    *,
    split_key: str | None = None,
    trust_split: bool = False,
    label_key: str | None = None,
    n_importance_samples: int | None = None,
    key_added: str | None = None,
    rng: Seed = 0,
) -> Result:
    """Measure a model's likelihood, its use of the latent, and how well generated cells cover the real ones.

    Parameters
    ----------
    adata
        The data, with the values that the model was trained on.
    {model}
    {split_key}
    {trust_split}
    {label_key}
    n_importance_samples
        Latent draws per cell for `iwae`; 100 by default.
    {key_added}
    {rng}

    Returns
    -------
    The result, also stored in `adata.uns["vae_eval"]`. Its scores include `nll_train`, `nll_test`, `nll_null`,
    `kl`, `elbo` and `iwae` (nats per cell, over up to 2,000 held-out cells), `active_units`, and for generated
    cells `mean_r`, `variance_r`, `mmd`, `frechet`, `precision`, `recall` and `coverage`, each also with the prefixes
    `reconstructed_`, `floor_` and `shuffled_`. Its tables are `per_dimension`, `per_gene`, `per_label` and `history`.

    Examples
    --------
    >>> result = ve.tl.intrinsic(adata, model)
    >>> print(result.scores["nll_test"] < result.scores["nll_null"])
    True
    """
    setup = resolve(
        adata, model, label_key=label_key, split_key=split_key, trust_split=trust_split, key_added=key_added, rng=rng
    )
    return store_result(setup, evaluation.intrinsic(setup, n_samples=n_importance_samples))
