"""`tl.align`."""

from collections.abc import Iterable, Mapping, Sequence

from vae_eval._call import one_call
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.evaluate.alignment import evaluation
from vae_eval.evaluate.alignment.pairing import Options
from vae_eval.evaluate.setup.arguments import Seed, resolve
from vae_eval.evaluate.setup.provenance import store_result
from vae_eval.metrics.alignment.matching import Metric, check_counts
from vae_eval.metrics.stats.sampling import SampleSize, scored_size
from vae_eval.results import Result


@shared_params
@one_call()
def align(
    mdata: Data,
    model: object = None,
    *,
    use_rep: str | Sequence[str] | Mapping[str, str] | None = None,
    modalities: Sequence[str] | None = None,
    label_key: str | None = None,
    batch_key: str | None = None,
    split_key: str | None = None,
    trust_split: bool = False,
    recall_ks: Iterable[int] = (1, 10, 50),
    predictions: Mapping[str, object] | None = None,
    metric: Metric = "euclidean",
    k_mixing: int = 20,
    k_entropy: int = 30,
    k_transfer: int = 15,
    baseline: bool = True,
    sample_size: SampleSize = "auto",
    key_added: str | None = None,
    rng: Seed = 0,
) -> Result:
    """Measure how close each cell lies to its match in the other modality.

    Parameters
    ----------
    mdata
        Paired data. Cells pair by name, and those in one modality only are counted and left out.
    model
        A trained MULTIVI or TOTALVI, or a model of several modalities from :func:`vae_eval.models.wrap`.
    use_rep
        In place of a model, a key in each modality's `obsm`, or a key by modality. On a plain AnnData, a pair of keys.
        Each embedding must have been computed from that modality alone.
    modalities
        The modalities to compare, pair by pair. By default all.
    label_key
        Cell types, for label transfer and the scores within types. By default a column with a usual name.
    batch_key
        Batches, which may have measured different features, as with two antibody panels. By default the model's, or a
        column with a usual name.
    split_key
        The `obs` column that marks `train` and `test` cells. By default the model's record, or else
        `obs["split"]`. Only held-out cells are scored; without any split, all are.
    {trust_split}
    recall_ks
        The numbers of nearest cells among which to look for the match.
    predictions
        By modality, its values as predicted from another one: an AnnData or a DataFrame, on the scale of
        that modality's `X`. They replace the model's predictions.
    metric
        `"euclidean"` or `"cosine"`.
    k_mixing, k_entropy, k_transfer
        The neighbours for modality mixing, modality entropy and label transfer.
    baseline
        Whether to fit and score the linear baseline, CCA, which reads each modality's values.
    sample_size
        How many cells are scored, each against all cells. `"auto"` scores all of up to 250,000 pairs, and a sample
        of 20,000 beyond; `"all"` scores every cell, of up to 2,000,000 pairs. A sample has extra cells of
        small types and is weighted, and its intervals cover what `"all"` would give.
    {key_added}
    {rng}

    Returns
    -------
    The result, also stored in `mdata.uns["vae_eval"]`. Its scores are means over directions and pairs:
    `foscttm` and `recall_at_<k>`, both also with the prefix `within_type_`, `modality_mixing`, `modality_entropy`
    and `label_transfer_accuracy`; and `worst_direction_macro_f1`. Their references have the prefixes `cca_`,
    `chance_` and `balanced_`. Predictions add `prediction_mse`, `prediction_pearson` and `type_mean_r`, each also with
    `baseline_`; where several modalities are predicted, each has its own error, as `protein.prediction_mse`. Its
    tables are `per_pair`, `per_direction`, `per_label`, `recall_curve`, `confusion`,
    `per_prediction` and `per_feature`.

    Examples
    --------
    >>> result = ve.tl.align(mdata, use_rep="X_latent", label_key="cell_type")
    >>> print(result.scores["foscttm"] < result.scores["chance_foscttm"])
    True
    """
    if model is None and use_rep is None and predictions is None:
        raise TypeError("Pass a trained model, each modality's embedding as use_rep, or predictions.")
    if model is not None and use_rep is not None:
        raise ValueError("Pass either a model or use_rep, not both: use_rep replaces the model.")
    ks = list(recall_ks) if isinstance(recall_ks, Iterable) else [recall_ks]
    for k in ks:
        check_counts(recall_ks=k)
    check_counts(k_mixing=k_mixing, k_entropy=k_entropy, k_transfer=k_transfer)
    scored_size(0, sample_size)
    setup = resolve(
        mdata,
        model,
        label_key=label_key,
        batch_key=batch_key,
        split_key=split_key,
        trust_split=trust_split,
        key_added=key_added,
        rng=rng,
    )
    result = evaluation.align(
        setup,
        use_rep=use_rep,
        modalities=modalities,
        predictions=predictions,
        baseline=baseline,
        options=Options(metric, tuple(sorted(set(map(int, ks)))), k_mixing, k_entropy, k_transfer),
        sample_size=sample_size,
    )
    return store_result(setup, result)
