"""Run a comparison, and gather it into one table."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from vae_eval.data.names import listing
from vae_eval.evaluate.comparison import ranking, stored
from vae_eval.evaluate.comparison.candidates import SCORES, Candidate
from vae_eval.evaluate.comparison.embeddings import MIXING_SETTINGS, compare_labels, compare_mixing
from vae_eval.evaluate.comparison.likelihoods import compare_likelihoods
from vae_eval.evaluate.comparison.responses import compare_responses
from vae_eval.evaluate.labels.cells import why_no_labels
from vae_eval.evaluate.perturbation.inputs.reading import Options
from vae_eval.evaluate.perturbation.inputs.scales import Values
from vae_eval.evaluate.setup import provenance
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.results import Estimate, Result
from vae_eval.results.scores import COMPARED

_SUMMARISED = ("macro_f1", "nmi", "iwae", "within_label_mixing")
_BASELINES = ("pca_macro_f1", "pca_accuracy", "pca_nmi", "pca_ari")


def compare(
    base: Setup,
    candidates: list[Candidate],
    *,
    group_key: str | None,
    options: Options,
    prediction_values: Values | Mapping[str, Values] | None,
) -> Result:
    """Score every candidate by each tool that the data allow. `base` holds the data, the keys and the seed."""
    stored.refuse_stale(base, candidates)
    live = {candidate: candidate.setup for candidate in candidates if candidate.setup is not None}
    result = Result(
        "compare", {"split_key": base.split_key, "group_key": group_key, "method": "leiden", **MIXING_SETTINGS}
    )
    if live:
        result.params |= {"label_key": base.label_key, "batch_key": base.batch_key}
    if base.batch_key is not None:
        compare_mixing(live)
    if live and base.label_key is not None:
        compare_labels(live, result, group_key)
    elif live:
        result.notes["label_key"] = why_no_labels(base)
    if any(setup.model is not None for setup in live.values()):
        compare_likelihoods(live, result)
    stored.adopt_likelihoods(candidates)
    references = [] if base.screen is None else compare_responses(base, candidates, options, prediction_values, result)

    for setup in live.values():
        base.sizes.update(setup.sizes)
    result.provenance = provenance.describe(base)
    differences = stored.adopt_stored(candidates, stored.settings_of(result) if live else None)
    if len(differences):
        result.tables["differences"] = differences
        result.notes["differences"] = stored.describe_differences(differences)
    result.provenance["candidates"] = {candidate.name: _origin(candidate) for candidate in candidates}
    _tabulate(candidates + references, result)
    return result


def _origin(candidate: Candidate) -> dict[str, Any]:
    if candidate.setup is not None:
        return {"use_rep": candidate.setup.use_rep, **provenance.describe(candidate.setup)}
    if candidate.stored is None:
        return {"runs": candidate.origins}
    return {"stored": candidate.stored.tool, **candidate.stored.provenance}


def _tabulate(candidates: list[Candidate], result: Result) -> None:
    """Show each score that this call tried to take, or that a stored result has."""

    def shown(score: str) -> bool:
        defined = [not math.isnan(c.result.estimates[score].value) for c in candidates if score in c.result.estimates]
        return any(defined) or any(c.setup is not None and score in c.result.estimates for c in candidates)

    directions = {score: COMPARED[score].better for tool in SCORES.values() for score in tool if shown(score)}
    if not directions:
        raise ValueError(
            "There is nothing to compare these candidates by. Pass label_key or batch_key, or the models themselves."
        )
    columns = [*directions, *filter(shown, _BASELINES)]
    for candidate in candidates:
        scores = candidate.result
        scores.undefined(set(columns) - set(scores.estimates), "This score was not taken for this candidate.")
        for score in columns:
            result.record(f"{candidate.name}.{score}", scores.estimates[score], or_else=scores.notes.get(score, ""))
        result.notes |= {f"{candidate.name}.{k}": note for k, note in scores.notes.items() if k not in scores.estimates}

    per_score = ranking.standings(candidates, directions)
    n_ranked = per_score["gap"].groupby("score").count()
    lead = max(directions, key=lambda score: min(2, n_ranked[score]))  # the first that ranks two
    names = pd.Index([candidate.name for candidate in candidates], name="name")
    table = pd.DataFrame([candidate.result.scores[columns].to_numpy() for candidate in candidates], names, columns)
    gaps = per_score.loc[lead][["gap", "gap_low", "gap_high", "standing"]]
    table = pd.concat([table[[lead]], gaps, table.drop(columns=lead)], axis=1)
    if any(candidate.verdict for candidate in candidates):
        table.insert(len(gaps.columns) + 1, "verdict", [candidate.verdict for candidate in candidates])
    summarised = dict.fromkeys([lead, *(score for score in _SUMMARISED if n_ranked.get(score, 0) > 1)])
    finding = " ".join(ranking.summary(score, per_score.loc[score]) for score in summarised)
    gains = [c.result.estimates.get("macro_f1_gain", Estimate(math.nan)).low for c in candidates]
    if not any(gain > 0 for gain in gains) and any(gain <= 0 for gain in gains):
        finding += " No candidate's macro_f1 is clearly above that of PCA with as many dimensions."
    if suspects := [c.name for c in candidates if "labels_seen" in c.result.notes and "macro_f1" not in c.unranked]:
        finding += f" {listing(suspects)} may have been trained on the labels: see the notes."
    if summarised.keys() & set(SCORES["mixing"]):
        finding += " Mixing alone also rewards an embedding that blurs everything."
    verdicts = {c.name: c.verdict for c in candidates if c.verdict}
    if verdicts:
        passing = [name for name, status in verdicts.items() if status == "pass"]
        finding += (
            f" The verdict is a pass for {listing(passing)}." if passing else " No candidate's verdict is a pass."
        )
    result.params["roles"] = [candidate.role for candidate in candidates]
    result.params["ranked_by"] = lead
    result.notes = {"summary": finding, **result.notes}
    result.tables = {
        "table": table,
        "per_score": per_score,
        "pairs": ranking.pairs(candidates, directions),
        **result.tables,
    }
