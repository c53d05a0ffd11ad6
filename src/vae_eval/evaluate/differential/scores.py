"""Turn the comparisons into scores with intervals, and into tables."""

import numpy as np
import pandas as pd

from vae_eval.evaluate.differential.calls import Calls, Support
from vae_eval.metrics.differential.fold_changes import Agreement
from vae_eval.metrics.stats import intervals
from vae_eval.metrics.stats.groups import ratio
from vae_eval.results import Estimate, Result

FOLD_CHANGE_SCORES = ("lfc_pearson", "baseline_lfc_pearson", "ceiling_lfc_pearson", "lfc_pearson_gain", "lfc_slope")
CALL_SCORES = ("n_calls", "false_call_rate", "tested_call_share", "n_no_count_genes", "n_null_calls")
GROUP_COLUMNS = [
    "n_cells", "n_checking_cells", "held_out", *FOLD_CHANGE_SCORES, "lfc_pearson_gain_low", "lfc_pearson_gain_high",
    *CALL_SCORES, "false_call_rate_low", "false_call_rate_high",
]  # fmt: skip

_UNSUPPORTED = {
    "group": object, "gene": object, "probability": float, "model_lfc": float, "counts_lfc": float,
    "false_chance": float, "total_counts": float,
}  # fmt: skip


def empty_tables() -> dict[str, pd.DataFrame]:
    """Return the result's tables without any rows."""
    return {
        "per_group": pd.DataFrame(np.empty((0, len(GROUP_COLUMNS))), pd.Index([], object, name="group"), GROUP_COLUMNS),
        "unsupported": pd.DataFrame({column: np.empty(0, kind) for column, kind in _UNSUPPORTED.items()}),
    }


def record_fold_changes(result: Result, table: pd.DataFrame, scored: np.ndarray, agreement: Agreement) -> None:
    """Record the means over the `scored` groups, and add every group's own scores to the table."""
    # A group in which the decoder sees no change must not drop out of the mean.
    model, baseline = np.nan_to_num(agreement.model), np.nan_to_num(agreement.baseline)
    gains = [_correlation(each, 2) for each in (model - baseline).T]
    table["lfc_pearson"], table["baseline_lfc_pearson"] = agreement.model[0], agreement.baseline[0]
    table["ceiling_lfc_pearson"], table["lfc_slope"] = agreement.ceiling, ratio(*agreement.covariances)
    table[["lfc_pearson_gain", "lfc_pearson_gain_low", "lfc_pearson_gain_high"]] = np.array(gains)
    scored = scored & ~np.isnan(agreement.baseline[0])
    if not scored.any():
        result.undefined(FOLD_CHANGE_SCORES, "The groups have the same values in the data.")
        return
    result.record("lfc_pearson", _correlation(model[:, scored].mean(axis=1), 1))
    result.record("baseline_lfc_pearson", _correlation(baseline[:, scored].mean(axis=1), 1))
    result.record("ceiling_lfc_pearson", np.nan_to_num(agreement.ceiling[scored]).mean())
    result.record("lfc_pearson_gain", _correlation((model - baseline)[:, scored].mean(axis=1), 2))
    slope = ratio(*agreement.covariances[:, scored].sum(axis=1))
    result.record("lfc_slope", float(slope), or_else="The groups' differences do not replicate in the counts.")
    if np.isnan(agreement.model[0, scored]).all():
        result.undefined(["lfc_pearson"], "The decoder gives every group the same expression.")


def record_calls(
    result: Result,
    table: pd.DataFrame,
    scored: np.ndarray,
    distinct: np.ndarray,
    calls: list[Calls],
    support: list[Support],
) -> None:
    """Record the scores of the calls, and add every group's own to the table.

    Each of the `distinct` comparisons counts, but only the `scored` ones in the shares of calls.
    """
    table["n_calls"] = [len(each.genes) for each in calls]
    rates = [_false_call_rate(each) for each in support]
    table[["false_call_rate", "false_call_rate_low", "false_call_rate_high"]] = np.array(rates)
    table["tested_call_share"] = [_tested_share(each) for each in support]
    table["n_no_count_genes"] = [np.count_nonzero(each.totals == 0) for each in support]
    table["n_null_calls"] = [each.n_between_halves for each in calls]

    n_calls = table["n_calls"][distinct].sum()
    pooled = Support.pooled([support[group] for group in np.flatnonzero(scored & distinct)])
    no_calls = "The model calls no gene" + (" in the groups with enough held-out cells." if n_calls else ".")
    too_weak = "The checking cells have too few counts of every called gene. Hold out more cells."
    without_counts = [each.genes[found.totals == 0] for each, found in zip(calls, support, strict=True)]
    result.record("n_calls", n_calls)
    result.record("false_call_rate", _false_call_rate(pooled), or_else=too_weak if len(pooled.totals) else no_calls)
    result.record("tested_call_share", _tested_share(pooled), or_else=no_calls)
    result.record("n_no_count_genes", len(np.unique(np.concatenate(without_counts))))
    result.record("n_null_calls", table["n_null_calls"].sum())


def unsupported(
    groups: pd.Index, features: pd.Index, calls: list[Calls], support: list[Support], changes: list[np.ndarray]
) -> pd.DataFrame:
    """List the first `groups`' calls that are likelier false than true, with the model's and the counts' `changes`."""
    parts = []
    for group, (made, found) in enumerate(zip(calls[: len(groups)], support, strict=False)):
        keep = found.chances[0] > 0.5
        genes = made.genes[keep]
        by_gene = (*(each[group, genes] for each in changes), found.chances[0, keep], found.totals[keep])
        parts.append((np.full(len(genes), group), genes, np.abs(made.probabilities[keep]), *by_gene))
    group_of, genes, *numbers = map(np.concatenate, zip(*parts, strict=True))
    table = pd.DataFrame(dict(zip(_UNSUPPORTED, (groups[group_of], features[genes], *numbers), strict=True)))
    return table.astype(_UNSUPPORTED)


def _correlation(replicates: np.ndarray, bound: float) -> Estimate:
    value, low, high = intervals.of_jackknife(replicates[0], replicates[1:])
    return Estimate(*np.clip([value, low, high], -bound, bound))


def _false_call_rate(support: Support) -> Estimate:
    """Average the calls' chances. The interval is no narrower than that of a share of the calls that were tested."""
    n_tested = int(np.count_nonzero(support.tested | (support.totals == 0)))
    if not n_tested:
        return Estimate(np.nan)
    rates = support.chances.mean(axis=1)
    by_cells, by_calls = intervals.of_jackknife(rates[0], rates[1:]), intervals.of_share(rates[0], n_tested)
    return Estimate(rates[0], max(min(by_cells.low, by_calls.low), 0), min(max(by_cells.high, by_calls.high), 1))


def _tested_share(support: Support) -> float:
    return float(support.tested.mean()) if len(support.tested) else np.nan
