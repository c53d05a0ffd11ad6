"""Run a comparison, and gather it into one table."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from vae_eval.evaluate import provenance
from vae_eval.evaluate.comparison import ranking, stored
from vae_eval.evaluate.comparison.candidates import SCORES, Candidate, resolve
from vae_eval.evaluate.comparison.embeddings import MIXING_SETTINGS, compare_labels, compare_mixing
from vae_eval.evaluate.comparison.likelihoods import compare_likelihoods
from vae_eval.evaluate.context import Context
from vae_eval.evaluate.targets import why_no_labels
from vae_eval.results import Estimate, Result

_SUMMARISED = ("nmi", "iwae", "within_label_mixing")
_BASELINES = ("pca_macro_f1", "pca_accuracy", "pca_nmi", "pca_ari")


def compare(
    base: Context,
    entries: Mapping[str, Any],
    *,
    label_key: str | None,
    batch_key: str | None,
    split_key: str | None,
    group_key: str | None,
) -> Result:
    """Score every candidate by each tool that the data allow. `base` holds the data and the seed."""
    for key in filter(None, (label_key, batch_key, group_key)):
        base.labels(key)  # refused now, if at all, and not after the models' passes
    candidates = resolve(base, entries, split_key)
    live = {candidate: candidate.context for candidate in candidates if candidate.context is not None}
    result = Result("compare", {"split_key": split_key, "group_key": group_key, "method": "leiden", **MIXING_SETTINGS})
    # A key that a model was set up with comes before one that is merely customary.
    for context in sorted(live.values(), key=lambda c: getattr(c.model, "label_key", None) is None):
        label_key = context.label_key(label_key, result)
    for context in sorted(live.values(), key=lambda c: getattr(c.model, "batch_key", None) is None):
        batch_key = context.batch_key(batch_key, result)
    if batch_key is not None:  # first, since it searches for the most neighbours
        compare_mixing(live, batch_key, label_key)
    if live and label_key is not None:
        compare_labels(live, result, label_key, split_key, group_key)
    elif live:
        result.notes["label_key"] = why_no_labels(result)
    if any(context.model is not None for context in live.values()):
        compare_likelihoods(live, result, split_key)
    stored.adopt_likelihoods(candidates)

    base.sizes |= {purpose: size for context in live.values() for purpose, size in context.sizes.items()}
    result.provenance = provenance.describe(base)
    differences = stored.adopt_stored(candidates, stored.settings_of(result) if live else None)
    if len(differences):
        result.tables["differences"], result.notes["differences"] = (
            differences,
            stored.describe_differences(differences),
        )
    result.provenance["candidates"] = {candidate.name: _origin(candidate) for candidate in candidates}
    _tabulate(candidates, result)
    return result


def _origin(candidate: Candidate) -> dict[str, Any]:
    if candidate.context is not None:
        return {"use_rep": candidate.context.use_rep, **provenance.describe(candidate.context)}
    assert candidate.stored is not None
    return {"stored": candidate.stored.tool, **candidate.stored.provenance}


def _tabulate(candidates: list[Candidate], result: Result) -> None:
    """Show each score that this call tried to take, or that a stored result has."""

    def shown(score: str) -> bool:
        defined = [not math.isnan(c.found.estimates[score].value) for c in candidates if score in c.found.estimates]
        return any(defined) or any(c.context is not None and score in c.found.estimates for c in candidates)

    directions = {score: better for tool in SCORES.values() for score, better in tool.items() if shown(score)}
    if not directions:
        raise ValueError(
            "There is nothing to compare these candidates by. Pass label_key or batch_key, or the models themselves."
        )
    columns = [*directions, *filter(shown, _BASELINES)]
    for candidate in candidates:
        found = candidate.found
        found.undefined(
            [s for s in columns if s not in found.estimates], "This score was not taken for this candidate."
        )
        for score in columns:
            result.record(f"{candidate.name}.{score}", found.estimates[score], or_else=found.notes.get(score, ""))
        result.notes |= {f"{candidate.name}.{k}": note for k, note in found.notes.items() if k not in found.estimates}

    per_score = ranking.standings(candidates, directions)
    n_ranked = per_score["gap"].groupby("score").count()
    lead = max(directions, key=lambda score: min(2, n_ranked[score]))  # the first with rivals
    names = pd.Index([candidate.name for candidate in candidates], name="name")
    table = pd.DataFrame([candidate.found.scores[columns].to_numpy() for candidate in candidates], names, columns)
    gaps = per_score.loc[lead][["gap", "gap_low", "gap_high", "standing"]]
    table = pd.concat([table[[lead]], gaps, table.drop(columns=lead)], axis=1)
    told = dict.fromkeys([lead, *(score for score in _SUMMARISED if n_ranked.get(score, 0) > 1)])
    finding = " ".join(ranking.summary(score, per_score.loc[score]) for score in told)
    gains = [c.found.estimates.get("macro_f1_gain", Estimate(math.nan)).low for c in candidates]
    if not any(gain > 0 for gain in gains) and any(gain <= 0 for gain in gains):
        finding += " No candidate's macro_f1 is clearly above that of PCA with as many dimensions."
    if told.keys() & SCORES["mixing"]:
        finding += " Mixing alone also rewards an embedding that blurs everything."
    result.params["ranked_by"] = lead
    result.notes = {"summary": finding, **result.notes}
    result.tables = {
        "table": table,
        "per_score": per_score,
        "pairs": ranking.pairs(candidates, directions),
        **result.tables,
    }
