"""`tl.compare`."""

from collections.abc import Mapping, Sequence
from typing import Literal

from vae_eval._call import one_call
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.data.perturbations import Control
from vae_eval.evaluate.comparison import compare as evaluation
from vae_eval.evaluate.comparison.runs import resolve_runs
from vae_eval.evaluate.perturbation.inputs.reading import Options
from vae_eval.evaluate.perturbation.inputs.scales import Values
from vae_eval.evaluate.setup.arguments import Seed, resolve
from vae_eval.evaluate.setup.conditions import Folds, ScreenKeys
from vae_eval.evaluate.setup.provenance import store_result
from vae_eval.results import Result


@shared_params
@one_call()
def compare(
    adata: Data,
    candidates: Mapping[str, object],
    *,
    label_key: str | None = None,
    batch_key: str | None = None,
    split_key: str | None = None,
    trust_split: bool = False,
    group_key: str | None = None,
    perturbation_key: str | None = None,
    control: Control = None,
    held_out: Sequence[str | tuple[str, str]] | None = None,
    groupby: str | None = None,
    folds: Folds | None = None,
    target_key: str | None = None,
    values: Values = "counts",
    prediction_values: Values | Mapping[str, Values] | None = None,
    target_sum: float | None = None,
    layer: str | None = None,
    sep: str | None = None,
    replicate_key: str | None = None,
    extrapolates: bool = False,
    n_top: int = 20,
    suite: Literal["scib", "vcc"] | None = None,
    unintegrated_rep: str | None = None,
    key_added: str | None = None,
    rng: Seed = 0,
) -> Result:
    """Say which of several models, embeddings or predicted responses to use, by all the scores that the data allow.

    Parameters
    ----------
    adata
        An AnnData or MuData that every model can read.
    candidates
        By name: a trained model, an `obsm` key (or `"X"`), or the result of an earlier run or its key. With
        `perturbation_key` also predictions, or a file of them. A list holds replicates, such as the seeds of one
        setting: it is one candidate, whose intervals include the variation between the runs.
    {label_key}
    {batch_key}
    split_key, group_key
        As in :func:`vae_eval.tl.probe`.
    {trust_split}
    layer
        The layer that the PCA baseline is made from, and that predictions are compared with, in place of `X`.
    perturbation_key
        Compare predicted responses, paired over the held-out conditions, with the baselines and the ceiling as further
        rows. The models' latents are then compared only if `label_key` or `batch_key` is given.
    control, held_out, groupby, folds, target_key, values, target_sum
        As in :func:`vae_eval.tl.perturb_response`.
    sep, replicate_key, extrapolates, n_top
        As in :func:`vae_eval.tl.perturb_response`.
    prediction_values
        Likewise, for all candidates or as a dict by name.
    suite
        `"scib"` adds the scores of :func:`vae_eval.tl.scib`, and PCA as a row. In a screen, `"vcc"` adds those of the
        Virtual Cell Challenge.
    unintegrated_rep
        With `suite="scib"`, an `obsm` key with the cells before integration, in place of that PCA.
    {key_added}
    {rng}

    Returns
    -------
    The result, also stored in `adata.uns["vae_eval"]`. Its `table` has a row for each name and a column for each
    score, and the `standing` over all scores. `params["chosen"]` names the candidate to use. `per_score` has each
    score's interval and standing, `pairs` every difference, `stability` the agreement of replicates, `scib` the scIB
    table, `per_class` each label's F1, and `per_perturbation` each condition's scores.

    Examples
    --------
    >>> result = ve.tl.compare(adata, {{"CVAE": model, "counts": "X"}}, batch_key="batch")
    >>> ranking = result.table[["macro_f1", "standing"]]
    >>> ve.pp.hold_out_perturbations(screen, perturbation_key="perturbation", scheme="doubles")
    >>> true = screen.varm["shifts"].T
    >>> result = ve.tl.compare(screen, {{"true": true, "halved": true / 2}}, perturbation_key="perturbation")
    >>> result.table["standing"]["true"]
    'best'
    """
    if suite not in (None, "scib", "vcc"):
        raise ValueError(f"suite must be 'scib', 'vcc' or None, not {suite!r}.")
    if unintegrated_rep is not None and suite != "scib":
        raise ValueError("unintegrated_rep is for the scIB scores: pass suite='scib' too.")
    challenge = suite if suite == "vcc" else None
    screen = None
    if perturbation_key is not None:
        screen = ScreenKeys(perturbation_key, control, held_out, groupby, sep, extrapolates, target_key, folds)
    elif any(given is not None for given in (control, held_out, groupby, folds, target_key, challenge)):
        raise ValueError(
            "control, held_out, groupby, folds, target_key and suite='vcc' are for a screen: pass perturbation_key too."
        )
    options = Options(values, None, layer, replicate_key, n_top, target_sum, challenge)
    setup = resolve(
        adata, layer=layer, screen=screen, split_key=split_key, trust_split=trust_split, key_added=key_added, rng=rng
    )
    for key in filter(None, (label_key, batch_key, group_key)):
        setup.cache.labels(key)  # raise on a bad column before any model runs
    setup, runs = resolve_runs(setup, candidates, label_key=label_key, batch_key=batch_key)
    result = evaluation.compare(
        setup,
        runs,
        group_key=group_key,
        options=options,
        prediction_values=prediction_values,
        with_scib=suite == "scib",
        unintegrated_rep=unintegrated_rep,
    )
    return store_result(setup, result)
