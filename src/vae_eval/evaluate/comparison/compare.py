"""Run a comparison, and gather it into one table."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from vae_eval.data.names import listing
from vae_eval.evaluate.comparison import scib, stored
from vae_eval.evaluate.comparison.candidates import Candidate
from vae_eval.evaluate.comparison.choice import Choice, check_structure
from vae_eval.evaluate.comparison.embeddings import MIXING_SETTINGS, compare_labels, score_mixing, why_populations
from vae_eval.evaluate.comparison.likelihoods import compare_likelihoods
from vae_eval.evaluate.comparison.ranking import Ranking
from vae_eval.evaluate.comparison.responses import compare_responses
from vae_eval.evaluate.comparison.runs import SCORES, Run, by_name, live_runs
from vae_eval.evaluate.comparison.stability import stability
from vae_eval.evaluate.comparison.structure import compare_structure
from vae_eval.evaluate.labels.cells import why_no_labels
from vae_eval.evaluate.perturbation.inputs.reading import Options
from vae_eval.evaluate.perturbation.inputs.scales import Values
from vae_eval.evaluate.setup import provenance
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.results import Estimate, Result
from vae_eval.results.scores import SCIB, Standing

_BASELINES = ("pca_macro_f1", "pca_accuracy", "pca_nmi", "pca_ari")


def compare(
    base: Setup,
    runs: list[Run],
    *,
    group_key: str | None,
    options: Options,
    prediction_values: Values | Mapping[str, Values] | None,
    with_scib: bool = False,
    unintegrated_rep: str | None = None,
) -> Result:
    """Score every run by each tool that the data allow. `base` holds the data, the keys and the seed."""
    stored.refuse_stale(base, runs)
    if with_scib:
        runs = runs + scib.unintegrated_runs(runs, unintegrated_rep)
    live = live_runs(runs)
    result = Result(
        "compare", {"split_key": base.split_key, "group_key": group_key, "method": "leiden", **MIXING_SETTINGS}
    )
    if live:
        result.params |= {"label_key": base.label_key, "batch_key": base.batch_key}
        if base.batch_key is not None:
            in_populations = why_populations(live)
            for run, setup in live.items():
                score_mixing(run, setup, in_populations, exact=with_scib)
                if with_scib:
                    scib.score_scib(run, setup, unintegrated_rep)
                setup.embedding.forget_neighbors()
        if base.label_key is not None:
            compare_labels(live, result, group_key)
        else:
            result.notes["label_key"] = why_no_labels(base)
        compare_structure(live, result)
    if any(setup.model is not None for setup in live.values()):
        compare_likelihoods(live, result)
    stored.adopt_likelihoods(runs)
    references = [] if base.screen is None else compare_responses(base, runs, options, prediction_values, result)

    for setup in live.values():
        base.sizes.update(setup.sizes)
    result.provenance = provenance.describe(base)
    differences = stored.adopt_stored(runs, stored.settings_of(result) if live else None)
    if len(differences):
        result.tables["differences"] = differences
        result.notes["differences"] = stored.describe_differences(differences)
    result.provenance["candidates"] = {name: _origin(group) for name, group in by_name(runs).items()}
    table = _rank([Candidate(group) for group in by_name(runs + references).values()], result)
    if len(stable := stability(live)):
        result.tables["stability"] = stable
        table = table.join(stable[["neighbour_stability", "cluster_stability"]])
    if with_scib:
        result.params["unintegrated_rep"] = unintegrated_rep
        scib.add_scib_table(live, result)
    result.tables = {"table": table, **result.tables}
    return result


def _origin(runs: list[Run]) -> dict[str, Any]:
    def describe(run: Run) -> dict[str, Any]:
        if run.setup is not None:
            return {"use_rep": run.setup.use_rep, **provenance.describe(run.setup)}
        return run.origin if run.stored is None else {"stored": run.stored.tool, **run.stored.provenance}

    alone = len(runs) == 1 and not (runs[0].origin and runs[0].setup is None)
    return describe(runs[0]) if alone else {"runs": list(map(describe, runs))}


def _rank(candidates: list[Candidate], result: Result) -> pd.DataFrame:
    """Rank by each score that this call tried to take, or that a stored result has, and return the main table."""

    def shown(score: str) -> bool:
        tried = [run for c in candidates for run in c.runs if score in run.result.estimates]
        return any(run.setup is not None or not math.isnan(run.result.estimates[score].value) for run in tried)

    scores = [score for tool in SCORES.values() for score in tool if shown(score)]
    if all(math.isnan(c.value("structure_kept")) for c in candidates) and set(scores) <= set(SCORES["structure"]):
        why = next((c.result.notes["structure_kept"] for c in candidates if "structure_kept" in c.result.notes), "")
        remedy = "Pass label_key or batch_key, or the models themselves."
        raise ValueError(f"There is nothing to compare these candidates by. {remedy} {why}".strip())
    lost = check_structure(candidates)
    columns = list(dict.fromkeys([*scores, *filter(shown, (*_BASELINES, *SCIB))]))
    for candidate in candidates:
        own = candidate.result
        own.undefined([score for score in columns if score not in own.estimates], _not_taken(candidate))
        for score in columns:
            result.record(f"{candidate.name}.{score}", own.estimates[score], or_else=own.notes.get(score, ""))
        result.notes |= {f"{candidate.name}.{key}": note for key, note in own.notes.items() if key not in own.estimates}

    ranking = Ranking(candidates, scores)
    choice, per_score = Choice(ranking, lost), ranking.per_score()
    main = choice.main_scores or [max(scores, key=lambda score: min(2, len(ranking.ranked(score))))]
    names = pd.Index([candidate.name for candidate in candidates], name="name")
    values = pd.DataFrame([[candidate.value(score) for score in columns] for candidate in candidates], names, columns)
    table = values[main].copy()
    if any(candidate.verdict for candidate in candidates):
        table["verdict"] = [candidate.verdict for candidate in candidates]
    table["standing"] = [choice.standings[candidate].value for candidate in candidates]
    table = pd.concat(
        [table, per_score.loc[main[0]][["gap", "gap_low", "gap_high"]], values.drop(columns=main)], axis=1
    )
    result.params |= {"roles": [candidate.role for candidate in candidates], "ranked_by": main[0]}
    result.params["chosen"] = None if choice.chosen is None or choice.chosen in lost else choice.chosen.name
    result.notes = {"summary": "\n".join([*choice.lines(), *_cautions(choice, candidates)]), **result.notes}
    result.tables = {"per_score": per_score, "pairs": ranking.pairs(), **result.tables}
    return table


def _not_taken(candidate: Candidate) -> str:
    is_embedding = all(run.setup is not None and run.setup.model is None for run in candidate.runs)
    return f"{'An embedding has no decoder, so some scores' if is_embedding else 'Some scores'} were not taken."


def _cautions(choice: Choice, candidates: list[Candidate]) -> list[str]:
    """Say what a reader should know before acting on the choice."""
    lines = []
    gains = [c.result.estimates.get("macro_f1_gain", Estimate(math.nan)).low for c in candidates]
    if not any(gain > 0 for gain in gains) and any(gain <= 0 for gain in gains):
        lines.append("No candidate's macro_f1 is clearly above that of PCA with as many dimensions.")
    if suspects := [c.name for c in candidates if "labels_seen" in c.result.notes and "macro_f1" not in c.unranked]:
        lines.append(f"{listing(suspects)} may have been trained on the labels: see the notes.")
    if any(c.verdict for c in candidates):
        passing = [c.name for c in candidates if c.verdict == "pass"]
        lines.append(
            f"The verdict is a pass for {listing(passing)}." if passing else "No candidate's verdict is a pass."
        )
    rivals = [c for c in candidates if c.role == "candidate"]
    n_runs = [len(c.distinct) for c in rivals]
    if len(rivals) > 1 and max(n_runs) == 1:
        lines.append("With single runs, a small difference may be the seed's. Pass lists of runs to test it.")
    elif len(rivals) > 1 and max(n_runs) == 2 and Standing.TIED in choice.standings.values():
        lines.append("Two runs show only large differences. A third would narrow the intervals a lot.")
    return lines
