"""The checks of a query on its reference, and what the other checks mean for a model whose weights were frozen."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from vae_eval.data.names import listing
from vae_eval.protocol.judge import Check, Judge
from vae_eval.protocol.verdict import conclude
from vae_eval.results import Estimate, Result, Verdict

_MOST_NAMED = 3
_MOST_BORDERLINE = 0.05  # the cells of a population get much the same novelty, so all can fall just short together
_LOOK_AT_THEM = "Check the marker genes of the cells whose obs['mapping_novelty'] exceeds 0.9."
_MORE_CELLS = "Map more cells at once, or leave out those that obs['mapping_novel'] marks."
_GIVE_COUNTS = "Put the counts or log values of reference and query in X, without NaN, or name their layer with layer=."
_OTHER_REFERENCE = (
    "See which cells the reference lacks, with ve.tl.mapping on the cells of both. Use a reference that has them, or "
    "make one model of reference and query together."
)
# A query's training moves only the weights of its new batches, and so can neither cause these faults nor mend them.
_BEYOND_TRAINING = (
    "undertrained", "overfitting", "dispersion_mismatch", "prior_mismatch", "mode_collapse", "uninformative_latent",
    "batch_effect",
)  # fmt: skip


def checks(judge: Judge, result: Result) -> list[Check]:
    """Judge a mapping as one use of a model. It can fail the gate, but wins nothing."""
    return [replace(check, rule=replace(check.rule, role="decides")) if check.rule.role == "asked" else check
            for check in _checks(judge, result)]  # fmt: skip


def verdict(judge: Judge, result: Result) -> Verdict:
    """Say whether the query can be trusted on the reference, in words about the query and not about a model."""
    judged = _checks(judge, result)
    concluded = conclude(result, judged, question="Can the query be trusted on this reference?")
    if concluded.status == "pass":
        told = [check for check in judged if check.rule.name in ("query_explained", "confident_labels") or check.flag]
        # Labels that could not be checked are worth a word only if the query has some.
        told = [check for check in told if check.status != "skipped" or result.params.get("absent_labels")]
        next_step = "Use the mapping."
        if "per_label" in result.tables:
            next_step = "Use obs['mapping_label'] where obs['mapping_confidence'] is 0.9 or more."
    else:
        told = [check for check in judged if check.status in ("fail", concluded.status)]
        next_step = concluded.next_step
    summary = " ".join(check.reason for check in told)
    concluded.tables["outcome"] = concluded.tables["outcome"].assign(summary=summary, next_step=next_step)
    return concluded


def of_query_model(judge: Judge, judged: Sequence[Check]) -> list[Check]:
    """Reread a gate's checks for a model that scArches extended. What it fits badly is the reference's misfit."""
    reread = []
    for check in judged:
        if check.rule.name in ("loss_fell", "reconstruction_improved") and check.status == "fail":
            check = judge.skip(
                check.rule.name, "A query's loss need not fall, since the reference's weights are frozen."
            )
        elif check.rule.name == "every_type_trained":  # its record lists the query's cells, and not the reference's
            continue
        elif check.flag in _BEYOND_TRAINING and check.rule.gate > 0:
            check = replace(check, flag="reference_mismatch", action=_OTHER_REFERENCE, remedy="")
        reread.append(check)
    return reread


def _checks(judge: Judge, result: Result) -> list[Check]:
    result.provenance["thresholds"] = judge.thresholds  # the plot draws one, also from a part of a verdict
    if "populations" not in result.tables:
        return [judge.skip("query_explained", result.notes["novel_share"]), _genes(judge, result)]
    score = result.scores
    explained = judge.score(
        "query_explained", result, "novel_share",
        f"Of the {result.params['n_query']:,} query cells, {score['novel_share']:.1%} are unlike any in the reference.",
        remedy=_MORE_CELLS,
    )  # fmt: skip
    if explained.status == "pass" and not result.params["expression"]:
        reason = f"{explained.reason} But there are no counts, and an embedding often hides a type among known ones."
        explained = replace(explained, status="inconclusive", reason=reason, remedy=_GIVE_COUNTS)
    elif explained.status == "pass" and score["borderline_share"] > _MOST_BORDERLINE:
        reason = f"{explained.reason} But another {score['borderline_share']:.0%} are nearly so."
        explained = replace(explained, status="inconclusive", reason=reason, remedy=_LOOK_AT_THEM)
    elif explained.status == "inconclusive":
        limit = judge.thresholds["query_explained"]
        explained = replace(
            explained, reason=f"{explained.reason} So few cells cannot show that under {limit:.0%} are."
        )
    elif explained.status == "pass":
        explained = replace(explained, remedy="", fitness="fit")
    placed = (
        f"The embedding puts {score['misplaced_share']:.0%} of the query's other cells among reference cells that "
        "they do not resemble."
    )
    return [
        judge.score("populations_explained", result, "n_populations", _populations(result.populations)),
        explained,
        _samples(judge, result.per_sample),
        judge.score(
            "query_placed", result, "misplaced_share", placed,
            remedy="Embed the reference and the query with one model, and check that the cells' order was kept.",
        ),
        _labels(judge, result),
        _genes(judge, result),
    ]  # fmt: skip


def _populations(table: pd.DataFrame) -> str:
    if table.empty:
        return "The reference explains every population of the query."
    named = []
    for row in table.head(_MOST_NAMED).itertuples():
        remarks = [f"high in {row.markers}"] * bool(row.markers)
        remarks += [f"nearest to {row.nearest_label!r}"] * (row.nearest_label not in ("", row.label))
        cells = f"{row.n_cells:,} cells{f', mostly {row.label!r}' if row.label else ''}"
        named.append(f"{cells} ({'; '.join(remarks)})" if remarks else cells)
    more = [f"{len(table) - _MOST_NAMED} more"] * (len(table) > _MOST_NAMED)
    count = "a population" if len(table) == 1 else f"{len(table)} populations"
    reason = f"The reference does not explain {count} of the query: {', and '.join(named + more)}."
    if len(known := table["label"][table["label"].eq(table["nearest_label"]) & table["label"].ne("")].unique()):
        reason += f" It has {listing(known, _MOST_NAMED)}, so look for a difference in state, protocol or subtype."
    return reason


def _samples(judge: Judge, table: pd.DataFrame) -> Check:
    shares = {name: Estimate(*row) for name, row in table[["novel_share", "low", "high"]].iterrows()}
    worst_first = sorted(shares, key=lambda name: -shares[name].low)
    unexplained = [name for name in worst_first if judge.side("samples_explained", shares[name]) == "fail"]
    if not unexplained:
        reason = "No sample of the query clearly has too many novel cells."
        return judge.decide("samples_explained", "pass", reason, Estimate(shares[worst_first[0]].low))
    named = [f"{name!r} ({shares[name].value:.0%} novel)" for name in unexplained[:_MOST_NAMED]]
    more = f" and {len(unexplained) - _MOST_NAMED} more" * (len(unexplained) > _MOST_NAMED)
    reason = f"Samples that it does not explain: {', '.join(named)}{more}."
    return judge.decide("samples_explained", "fail", reason, shares[unexplained[0]])


def _labels(judge: Judge, result: Result) -> Check:
    reason = f"Of the confident labels, {result.scores['confident_accuracy']:.0%} agree with the query's own."
    remedy = "Check that reference and query name their types alike. If they do, annotate the query by itself."
    check = judge.score("confident_labels", result, "confident_accuracy", reason, remedy=remedy)
    if check.status in ("pass", "skipped") or result.disagreements.empty:
        return check
    label, transferred, n_cells = result.disagreements.iloc[0]
    reason += (
        f" Most often, {label!r} is given {transferred!r} ({n_cells:,} of {result.disagreements['n_cells'].sum():,})."
    )
    if absent := result.params["absent_labels"]:
        reason += f" The reference has no {listing(absent, _MOST_NAMED)}."
    return replace(check, reason=reason)


def _genes(judge: Judge, result: Result) -> Check:
    padded, n_genes = result.padded_genes.index, result.params["n_genes"]
    if padded.empty:
        return judge.decide("genes_measured", "pass", "No gene is missing from the query.", Estimate(0))
    share = Estimate(result.scores["n_padded_genes"] / n_genes)
    reason = f"{len(padded):,} of {n_genes:,} genes are zero in the whole query, as if padded: {listing(padded)}."
    return judge.decide("genes_measured", judge.side("genes_measured", share), reason, share)
