"""`tl.molecules`."""

from vae_eval._call import one_call
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.evaluate.molecules import evaluation
from vae_eval.evaluate.setup.arguments import Seed, resolve
from vae_eval.evaluate.setup.provenance import store_result
from vae_eval.results import Result


@shared_params
@one_call()
def molecules(
    adata: Data,
    model: object,
    *,
    batch_key: str | None = None,
    label_key: str | None = None,
    split_key: str | None = None,
    trust_split: bool = False,
    key_added: str | None = None,
    rng: Seed = 0,
) -> Result:
    """Withhold a fifth of each held-out cell's molecules, and score how well the model predicts them from the rest.

    It needs no labels. The decoder stands against a tuned PCA smoother, and the latent's neighbours within a batch
    against PCA's.

    Parameters
    ----------
    adata
        The data, with the UMI counts that the model was trained on: held-out cells, and training cells for the
        baseline.
    {model}
    {batch_key}
    {label_key}
    {split_key}
    {trust_split}
    {key_added}
    {rng}

    Returns
    -------
    The result, also stored in `adata.uns["vae_eval"]`. `decoder_gain` and `pca_gain` are nats per withheld molecule
    over the batch's mean profile. `decoder_advantage`, `latent_advantage` and `pca30_latent_advantage` are leads as
    shares of the baseline's gain, so 0 is a tie. They are NaN, with the reason, where the values are not counts of
    molecules or the data lack the training cells. The tables are `per_batch` and `per_label`.

    Examples
    --------
    >>> result = ve.tl.molecules(adata, model)
    >>> print(result.scores["decoder_gain"] > 0)
    True
    """
    setup = resolve(
        adata,
        model,
        batch_key=batch_key,
        label_key=label_key,
        split_key=split_key,
        trust_split=trust_split,
        key_added=key_added,
        rng=rng,
    )
    return store_result(setup, evaluation.molecules(setup))
