"""`tl.perturb_response`."""

from collections.abc import Mapping, Sequence
from typing import Literal

import pandas as pd
from anndata import AnnData

from vae_eval._call import one_call
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.data.perturbations import Control
from vae_eval.evaluate.perturbation import response as evaluation
from vae_eval.evaluate.setup.arguments import Seed, resolve
from vae_eval.evaluate.setup.conditions import Folds, ScreenKeys
from vae_eval.evaluate.setup.provenance import store_result
from vae_eval.protocol.judge import Judge
from vae_eval.protocol.perturbation import QUESTION, checks
from vae_eval.protocol.verdict import conclude
from vae_eval.results import Verdict


@shared_params
@one_call()
def perturb_response(
    adata: Data,
    model: object = None,
    *,
    perturbation_key: str,
    control: Control = None,
    held_out: Sequence[str | tuple[str, str]] | None = None,
    predictions: AnnData | pd.DataFrame | None = None,
    groupby: str | None = None,
    values: Literal["counts", "log", "shifts"] = "counts",
    n_top: int = 20,
    folds: Folds | None = None,
    target_key: str | None = None,
    suite: Literal["vcc"] | None = None,
    split_key: str | None = None,
    replicate_key: str | None = None,
    prediction_values: Literal["counts", "log", "shifts"] | None = None,
    target_sum: float | None = None,
    layer: str | None = None,
    sep: str | None = None,
    extrapolates: bool = False,
    thresholds: Mapping[str, float] | None = None,
    key_added: str | None = None,
    rng: Seed = 0,
) -> Verdict:
    """Judge whether a model predicts the responses to perturbations that it has not seen.

    Control cells are encoded and then decoded under each perturbation. The per-gene shifts are scored against the
    measured ones, beside simple baselines and the best score that sampling noise allows. No side is charged for its
    sampling noise, and none gains by it.

    Parameters
    ----------
    adata
        The whole screen: controls, training perturbations (for the baselines) and held-out ones.
    model
        A :class:`vae_eval.models.CVAE`, or a scvi-tools or wrapped model that has `perturbation_key` as its
        batch or a covariate.
    perturbation_key
        The `obs` column of perturbations. `A+B`, `B+A` and `A_B` are one double, and `A+ctrl` is `A`.
    control
        The label, or labels, of the unperturbed cells. By default `control`, `ctrl`, `non-targeting`, `NT`, `NTC`
        and `NegCtrl<digits>`, in any case.
    held_out
        The perturbations that the model was not trained on, or (perturbation, group) pairs with `groupby`. By
        default those of the split's `ood` cells, else those with no training cell, else the predicted ones.
    predictions
        In place of the model: an AnnData with the same `obs` columns, of predicted cells or of one row for each
        condition, with or without predicted controls; or a DataFrame of predicted shifts, perturbations × genes.
        Genes and labels are matched by name.
    groupby
        An `obs` column, such as the cell type, within whose groups shifts are taken.
    values
        What `adata` holds: `"counts"`, `"log"` (log1p of normalised counts), or `"shifts"` (each row is one
        perturbation's shift). It is checked against the values. Predicted counts are judged by summed counts, and
        predicted log values by the mean of the logs.
    n_top
        How many top genes to compare.
    folds
        For cross-validated predictions: the column, of `predictions` or of `adata.obs`, that gives each condition's
        fold, or a list with the held-out conditions of each fold. A fold's baselines are fitted on all other
        conditions. Without it and without a split, predictions for several groups are taken to leave out one group
        at a time.
    target_key
        Where the perturbations are guides, the `obs` column of their targets. A target's guides are pooled, and one
        in training is a leak.
    suite
        `"vcc"` adds the scores of the Virtual Cell Challenge 2026, as `vcc.pds_cosine` and so on, and `vcc.total`.
    split_key
        The `obs` column with the split; by default `"split"`.
    replicate_key
        An `obs` column of donors or batches. With fewer than ten held-out conditions these are resampled in place of
        cells.
    prediction_values
        What the predictions hold, if an AnnData differs from `values` or a DataFrame does not hold shifts.
    target_sum
        For predicted log values against counts: the total that cells were scaled to. By default that of the predicted
        cells if they have one, else 10,000.
    layer
        The layer to read in place of `X`, with `predictions`.
    sep
        What joins two targets, where the labels leave that open. `"+"` keeps names such as `IFN_beta` whole.
    extrapolates
        Declares that a wrapped model builds a condition from parts, such as gene embeddings, and so may be
        asked for labels that it was not trained on.
    thresholds
        Thresholds by name, in place of those in :func:`vae_eval.protocol.thresholds`.
    {key_added}
    {rng}

    Returns
    -------
    A verdict, also stored in `adata.uns["vae_eval"]`. Its scores, always under the same keys, cover the held-out
    conditions with a detectable effect: `skill`, `r2`, `pearson`, `top_de_overlap`, `top_de_jaccard`,
    `discrimination`, `centred_pearson`, `weighted_mse`, `weighted_r2`, `expression_r2`, `top_expression_r2` and
    `energy_distance`, and for doubles `interaction_skill`, `interaction_pearson`, `synergy_auroc` and
    `suppression_auroc`. The prefixes `baseline_`, `ceiling_`, `control_` and `seen_` give references. The tables are
    `per_perturbation`, `by_kind`, `baselines`, `per_gene`, `cells` and `interactions`, as far as they apply.

    Examples
    --------
    >>> ve.pp.hold_out_perturbations(screen, perturbation_key="perturbation", scheme="doubles")
    >>> verdict = ve.tl.perturb_response(screen, perturbation_key="perturbation", predictions=screen.varm["shifts"].T)
    >>> verdict.status
    'pass'
    """
    judge = Judge(thresholds)
    screen = ScreenKeys(perturbation_key, control, held_out, groupby, sep, extrapolates, target_key, folds)
    setup = resolve(adata, model, split_key=split_key, screen=screen, key_added=key_added, rng=rng)
    options = evaluation.Options(values, prediction_values, layer, replicate_key, n_top, target_sum, suite)
    result = evaluation.perturb_response(setup, predictions, options)
    result.provenance["thresholds"] = judge.thresholds
    return store_result(setup, conclude(result, checks(judge, result), question=QUESTION))
