"""`tl.differential`."""

from dataclasses import replace

from vae_eval._call import one_call
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.evaluate.differential import evaluation
from vae_eval.evaluate.setup.arguments import Seed, resolve
from vae_eval.evaluate.setup.provenance import store_result
from vae_eval.kernels.threads import serial_blas
from vae_eval.results import Result


@shared_params
@one_call()
def differential(
    adata: Data,
    model: object,
    *,
    groupby: str | None = None,
    split_key: str | None = None,
    trust_split: bool = False,
    batch_key: str | None = None,
    key_added: str | None = None,
    rng: Seed = 0,
) -> Result:
    """Check a model's differential expression, of each group against the rest, on the counts of other cells.

    Parameters
    ----------
    adata
        The data, with the values that the model was trained on. To compare conditions within a cell type, pass a
        copy of that type's cells.
    {model}
    groupby
        The `obs` column of the groups. By default the cell types, or else clusters of the PCA.
    {split_key}
    {trust_split}
    batch_key
        The `obs` column of batches, across which clusters are found where there are no groups. By default the
        model's, else one with a usual name such as `batch`.
    {key_added}
    {rng}

    Returns
    -------
    The result, also stored in `adata.uns["vae_eval"]`. Its scores include `lfc_pearson` with `baseline_lfc_pearson`,
    `ceiling_lfc_pearson` and `lfc_pearson_gain`; `false_call_rate`, `n_no_count_genes` and `n_null_calls` for the
    calls of scvi-tools' "change" mode; and `marker_f1`, `cell_cv_pearson` and `gene_cv_pearson` as in
    `scvi.criticism`. Its tables are `per_group`, and `unsupported` with the calls that the counts do not bear out.

    Examples
    --------
    >>> result = ve.tl.differential(adata, model, groupby="cell_type")
    >>> print(result.scores["lfc_pearson"] > 0.8)
    True
    >>> list(result.per_group.index)
    ['type_0', 'type_1', 'type_2', 'type_3']
    """
    setup = resolve(
        adata,
        model,
        label_key=groupby,
        batch_key=batch_key,
        split_key=split_key,
        trust_split=trust_split,
        key_added=key_added,
        rng=rng,
    )
    if setup.labels is not None and len(setup.labels.names) < 2:
        raise ValueError(f"obs[{groupby!r}] has fewer than two groups. Name a column that divides these cells.")
    notes = {key.replace("label_key", "groupby"): n.replace("label_key", "groupby") for key, n in setup.notes.items()}
    setup = replace(setup, notes=notes)
    with serial_blas():
        return store_result(setup, evaluation.differential(setup))
