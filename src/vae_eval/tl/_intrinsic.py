"""`tl.intrinsic`."""

from vae_eval._call import one_call
from vae_eval._on_disk import Data
from vae_eval.evaluate.intrinsic import evaluation
from vae_eval.evaluate.setup.arguments import Seed, resolve
from vae_eval.evaluate.setup.provenance import store_result
from vae_eval.results import Result


@one_call()
def intrinsic(
    adata: Data,
    model: object,
    *,
    split_key: str | None = None,
    label_key: str | None = None,
    n_importance_samples: int | None = None,
    key_added: str | None = None,
    rng: Seed = 0,
) -> Result:
    """Measure how good a model is on its own terms: likelihood, use of the latent, and generated cells.

    Parameters
    ----------
    adata
        The data, with the values that the model was trained on.
    model
        A trained scvi-tools model, or one from :func:`vae_eval.models.wrap`.
    split_key
        The `obs` column that marks `train` and `test` cells. By default the model's own record decides.
        Cells that the model was trained on never count as held out.
    label_key
        Cell types, to check that each is generated. By default the model's, or the most customary column.
    n_importance_samples
        Latent draws per cell for `iwae`; 100 by default.
    key_added
        Where to store the result in `uns["vae_eval"]`, in place of the tool's name.
    rng
        A seed or a NumPy generator.

    Returns
    -------
    The result, also stored in `adata.uns["vae_eval"]`. Its scores include `nll_train`, `nll_test`, `nll_null`,
    `kl`, `elbo` and `iwae` (nats per cell, over up to 2,000 held-out cells), `active_units`, and for generated
    cells `mean_r`, `variance_r`, `mmd`, `frechet`, `precision`, `recall` and `coverage`, each also with the prefixes
    `reconstructed_`, `floor_` and `shuffled_`. Its tables are `per_dimension`, `per_gene`, `per_label` and `history`.

    Examples
    --------
    >>> result = ve.tl.intrinsic(adata, model)
    >>> result.scores["iwae"]
    """
    setup = resolve(adata, model, label_key=label_key, split_key=split_key, key_added=key_added, rng=rng)
    return store_result(setup, evaluation.intrinsic(setup, n_samples=n_importance_samples))
