"""`tl.gates`."""

from collections.abc import Mapping, Sequence

from vae_eval._call import one_call
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.evaluate import gates as evaluation
from vae_eval.evaluate.mapping.cells import named_query
from vae_eval.evaluate.setup.arguments import Seed, resolve
from vae_eval.evaluate.setup.conditions import ScreenKeys
from vae_eval.evaluate.setup.presets import preset_named
from vae_eval.evaluate.setup.provenance import store_result
from vae_eval.protocol.judge import Judge
from vae_eval.results import Verdict


@shared_params
@one_call()
def gates(
    adata: Data,
    model: object,
    *,
    label_key: str | None = None,
    batch_key: str | None = None,
    split_key: str | None = None,
    trust_split: bool = False,
    perturbation_key: str | None = None,
    control: str | None = None,
    held_out: Sequence[object] | None = None,
    groupby: str | None = None,
    target_key: str | None = None,
    sep: str | None = None,
    extrapolates: bool = False,
    query_key: str | None = None,
    query: object = None,
    preset: str = "default",
    thresholds: Mapping[str, float] | None = None,
    stop_early: bool = True,
    key_added: str | None = None,
    rng: Seed = 0,
) -> Verdict:
    """Decide whether to trust a model: what passed, what failed, why, and what to do.

    Gate 0 asks whether the run can be trusted, Gate 1 whether the model reconstructs and generates cells well, and
    Gate 2 whether its latent space is more useful than a simple baseline.

    Parameters
    ----------
    adata
        An AnnData or MuData with the values that the model was trained on, and some cells that it was not.
    {model}
    {label_key}
    {batch_key}
    {split_key}
    {trust_split}
    perturbation_key, control, held_out, groupby, target_key, sep, extrapolates
        Also judge predicted responses to perturbations, as in :func:`vae_eval.tl.perturb_response`.
    query_key, query
        Also judge a query on its reference, as in :func:`vae_eval.tl.mapping`. A scArches model needs neither.
    preset
        `"smoke"` computes everything on few cells and cannot give a pass. `"default"` caps each costly check
        at the sample that it needs. `"full"` uses every cell, but at most 10,000 for generated cells
        and 50,000 for clustering and for fitting the null model.
    thresholds
        Thresholds to change, by the names in :func:`vae_eval.protocol.thresholds`.
    stop_early
        Whether a failure of the model as a whole stops the run.
    {key_added}
    {rng}

    Returns
    -------
    The verdict, also stored in `adata.uns["vae_eval"]`. Print it to read it. It has a `status`, tables of `uses`,
    `checks` and `flags`, the underlying results as `parts`, and their `scores` under names such as
    `probe.macro_f1`.

    Examples
    --------
    >>> verdict = ve.tl.gates(adata, model)
    >>> verdict.status
    'pass'
    """
    judge = Judge(thresholds)
    screen = None
    if perturbation_key is not None:
        screen = ScreenKeys(perturbation_key, control, held_out, groupby, sep, extrapolates, target_key)
    elif any(given is not None for given in (control, held_out, groupby, target_key)):
        raise ValueError("control, held_out, groupby and target_key describe a screen: pass perturbation_key too.")
    setup = resolve(
        adata,
        model,
        label_key=label_key,
        batch_key=batch_key,
        split_key=split_key,
        trust_split=trust_split,
        screen=screen,
        query=named_query(query_key, query),
        preset=preset_named(preset),
        key_added=key_added,
        rng=rng,
    )
    return store_result(setup, evaluation.gates(setup, judge, stop_early=stop_early))
