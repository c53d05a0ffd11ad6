"""`tl.probe`."""

from vae_eval._call import one_call
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.evaluate.labels import probe as evaluation
from vae_eval.evaluate.labels.cells import require_labels
from vae_eval.evaluate.setup.arguments import Seed, resolve
from vae_eval.evaluate.setup.provenance import store_result
from vae_eval.results import Result


@shared_params
@one_call()
def probe(
    adata: Data,
    model: object = None,
    *,
    label_key: str | None = None,
    use_rep: str | None = None,
    layer: str | None = None,
    split_key: str | None = None,
    trust_split: bool = False,
    group_key: str | None = None,
    key_added: str | None = None,
    rng: Seed = 0,
) -> Result:
    """Measure how well a logistic regression predicts the labels from the latent, compared with PCA.

    Unlabelled cells and classes of fewer than 5 cells are left out and counted.

    Parameters
    ----------
    adata
        An AnnData or MuData.
    {model}
    {label_key}
    {use_rep}
    {layer}
    split_key
        An `obs` column: the probe learns from its `train` cells and is scored on its `test` cells.
        By default it is cross-validated. Cells marked `ood` are never used.
    {trust_split}
    group_key
        An `obs` column, such as the donor. No cell is predicted from cells of the same group.
    {key_added}
    {rng}

    Returns
    -------
    The result, also stored in `adata.uns["vae_eval"]`. Its scores include `accuracy` and `macro_f1`, those of the
    stronger PCA (`pca_accuracy`, `pca_macro_f1`) and the paired differences (`accuracy_gain`, `macro_f1_gain`).
    Its tables are `per_class` and `confusion`.

    Examples
    --------
    >>> result = ve.tl.probe(adata, model, label_key="cell_type", group_key="batch")
    >>> gain, low, high = result.intervals.loc["macro_f1_gain"]
    """
    setup = resolve(
        adata,
        model,
        use_rep=use_rep,
        layer=layer,
        label_key=label_key,
        split_key=split_key,
        trust_split=trust_split,
        key_added=key_added,
        rng=rng,
    )
    return store_result(setup, evaluation.probe(require_labels(setup), follow_split=True, group_key=group_key))
