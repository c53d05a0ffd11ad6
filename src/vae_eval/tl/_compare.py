"""`tl.compare`."""

from collections.abc import Mapping, Sequence
from typing import Literal

from vae_eval._call import one_call
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.data.perturbations import Control
from vae_eval.evaluate.comparison import compare as evaluation
from vae_eval.evaluate.comparison.candidates import resolve_candidates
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
    suite: Literal["vcc"] | None = None,
    key_added: str | None = None,
    rng: Seed = 0,
) -> Result:
    """Compare models, embeddings or predicted responses on the same cells and baselines, with paired intervals.

    Parameters
    ----------
    adata
        An AnnData or MuData that every model can read.
    candidates
        By name: a trained model, an `obsm` key (or `"X"`), or the result of an earlier run or its key. With
        `perturbation_key` also predictions, a file of them, or a list of several runs of one model.
    {label_key}
    {batch_key}
    split_key, group_key
        As in :func:`vae_eval.tl.probe`. Likelihoods are taken on the cells that all the models held out.
    {trust_split}
    layer
        The layer that the PCA baseline is made from, and that predictions are compared with, in place of `X`.
    perturbation_key
        Compare predicted responses, paired over the held-out conditions, with the baselines and the ceiling as further
        rows. The models' latents are then compared only if `label_key` or `batch_key` is given.
    control, held_out, groupby, folds, target_key, values, target_sum
        As in :func:`vae_eval.tl.perturb_response`.
    sep, replicate_key, extrapolates, n_top, suite
        As in :func:`vae_eval.tl.perturb_response`.
    prediction_values
        Likewise, for all candidates or as a dict by name.
    {key_added}
    {rng}

    Returns
    -------
    The result, also stored in `adata.uns["vae_eval"]`. Its `table` has a row for each name and a column for each
    score, with the `gap` to the best in the first score and the `standing` that follows from it. `per_score` has
    those for every score, `pairs` every difference, `per_class` each label's F1, and
    `per_perturbation` each condition's scores.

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
    screen = None
    if perturbation_key is not None:
        screen = ScreenKeys(perturbation_key, control, held_out, groupby, sep, extrapolates, target_key, folds)
    elif any(given is not None for given in (control, held_out, groupby, folds, target_key, suite)):
        raise ValueError(
            "control, held_out, groupby, folds, target_key and suite describe a screen: pass perturbation_key too."
        )
    options = Options(values, None, layer, replicate_key, n_top, target_sum, suite)
    setup = resolve(
        adata, layer=layer, screen=screen, split_key=split_key, trust_split=trust_split, key_added=key_added, rng=rng
    )
    for key in filter(None, (label_key, batch_key, group_key)):
        setup.cache.labels(key)  # raise on a bad column before any model runs
    setup, resolved = resolve_candidates(setup, candidates, label_key=label_key, batch_key=batch_key)
    result = evaluation.compare(
        setup, resolved, group_key=group_key, options=options, prediction_values=prediction_values
    )
    return store_result(setup, result)
