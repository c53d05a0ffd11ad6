"""Measure the verdicts' error rates on models whose condition is known from how they were made.

Run as `python -m benchmarks.zoo`. Models are trained once and cached, so an interrupted run resumes.
"""

import argparse
import functools
import logging
import warnings

import numpy as np
import pandas as pd
import scvi
from scipy.stats import binomtest

import vae_eval as ve
from benchmarks.zoo import faults, training, workflows
from benchmarks.zoo.recipes import DATASETS, RECIPES, RETRAINED, SIMULATED, applies
from benchmarks.zoo.truth import Case, condition
from vae_eval.data.labels import CELL_TYPE_COLUMNS, customary_columns
from vae_eval.models.resolve import adapter_for

WORKFLOWS = {f"workflows_{name}": name for name in workflows.NAMES}


def case_of(dataset, recipe):
    """Load one scVI model of the zoo, training it if need be."""
    adata, model, _ = training.load(dataset, recipe)
    truth = condition(dataset, recipe)
    options = {"label_key": dataset.label, "batch_key": dataset.batch}
    if recipe.leak:
        n_test = len(model.validation_indices)
        n_leaked = round(recipe.leak * n_test)
        test = np.concatenate([model.train_indices[:n_leaked], model.validation_indices[n_leaked:]])
        adata.obs["split"] = np.where(np.isin(np.arange(adata.n_obs), test), "test", "train")
        options["split_key"] = "split"
    if recipe.twist:
        model = faults.twisted(adata, model, recipe.twist)
    return Case(recipe.name, truth, adata, model, options)


def without_labels(case):
    """Remove every column of cell types, but for one that the model reads."""
    read = {covariate.key for covariate in adapter_for(case.model, case.adata).covariates}
    labels = {case.options.get("label_key"), *customary_columns(case.adata.obs, CELL_TYPE_COLUMNS)}
    adata = case.adata.copy()
    adata.obs = adata.obs.drop(columns=list(labels - read - {None}))
    return case._replace(adata=adata, options=case.options | {"label_key": None})


def judge(name, tuning, case, seeds):
    """Run the protocol on one model under each seed and once without labels, and yield a row for each."""
    runs = [(case, seed, True) for seed in range(seeds)]
    if case.tool == "gates":
        runs.append((without_labels(case), 0, False))
    for each, seed, labelled in runs:
        verdict = getattr(ve.tl, each.tool)(each.adata, each.model, rng=seed, **each.options)
        gates = verdict.gates.set_index("gate")["status"]
        yield {
            "dataset": name,
            "tuning": tuning,
            "recipe": case.name,
            "seed": seed,
            "labelled": labelled,
            **case.truth._asdict(),
            "status": verdict.status,
            "gate_0": gates.get(0),
            "gate_1": gates.get(1),
            "held_out": verdict.parts["intrinsic"].params["held_out"] if "intrinsic" in verdict.parts else "",
            "flags": " ".join(verdict.flags["flag"]),
            "open": " ".join(verdict.checks.query("decides and status in ['fail', 'inconclusive']")["check"]),
        }


def caught(runs):
    """Mark the verdicts that fail or raise the true flag."""
    return [run.status == "fail" or run.fault in run.flags.split() for run in runs.itertuples()]


def changed(pairs):
    """Mark the pairs of verdicts whose status differs, other than between pass and tie."""
    return pairs["status"].replace("tie", "pass") != pairs["status_first"].replace("tie", "pass")


def rates(runs):
    """Tabulate each rate as a count with its exact 95% interval."""
    first = runs[(runs["seed"] == 0) & runs["labelled"]]
    blind, later = runs[~runs["labelled"]], runs[runs["seed"] > 0]
    retrained = first[first["recipe"].str.endswith("_again")]
    retrained = retrained.assign(recipe=retrained["recipe"].str.removesuffix("_again"))
    blind, later, retrained = (
        part.merge(first, on=["dataset", "recipe"], suffixes=("", "_first")) for part in (blind, later, retrained)
    )
    sound, severe = first[first["fault"] == "none"], first[first["severe"]]
    flagged, blind_sound = severe[severe["flags"] != ""], blind[blind["fault"] == "none"]
    of_the_latent = blind["fault"].isin(["batch_effect", "overcorrection"]) | blind["recipe"].eq("one_dimension")
    outcomes = {
        "Sound models that fail": sound["status"] == "fail",
        "Sound models that are inconclusive": sound["status"] == "inconclusive",
        "Sound models with a red flag": sound["flags"] != "",
        "Severe faults that fail or are flagged": caught(severe),
        "First flags that name the true cause": flagged["flags"].str.split().str[0] == flagged["fault"],
        "New seeds of the verdict that change the status": changed(later),
        "Retrained models that change the status": changed(retrained),
        "Without labels: sound models that fail": blind_sound["status"] == "fail",
        "Without labels: sound models that pass or tie": blind_sound["status"].isin(["pass", "tie"]),
        "Without labels: severe faults that fail or are flagged": caught(blind[blind["severe"]]),
        "Of these: batch effects, overcorrection and one dimension": caught(blind[blind["severe"] & of_the_latent]),
        "Without labels: the same status as with them": blind["status"] == blind["status_first"],
    }
    return pd.Series({rate: count(sum(marks), len(marks)) for rate, marks in outcomes.items()})


def count(hits, trials):
    """Write a count with its Clopper–Pearson interval."""
    if not trials:
        return "no cases"
    low, high = binomtest(int(hits), trials).proportion_ci()
    return f"{hits} of {trials} ({low:.0%} to {high:.0%})"


def tally(values):
    """Count each value."""
    return ", ".join(f"{name} {n}" for name, n in values.value_counts().items())


def by_workflow(runs):
    """Count the verdicts of each recipe under each workflow. An inconclusive one says whether the split is why."""
    first = runs[(runs["seed"] == 0) & runs["labelled"]]
    names = first["recipe"].str.split(": ", expand=True).reindex(columns=[0, 1])
    status = first["status"].mask((first["status"] == "inconclusive") & (first["held_out"] == "unknown"), "unverified")
    return status.groupby([names[1].rename("workflow"), names[0]]).agg(tally).unstack(fill_value="")


def faults_against_flags(runs):
    """Count, for each true condition, the verdicts and their first flags."""
    first = runs[(runs["seed"] == 0) & runs["labelled"]]
    grade = first["severe"].map({True: ", severe", False: ", mild"}).where(first["fault"] != "none", "")

    table = first.assign(condition=first["fault"] + grade, flag=first["flags"].str.split().str[0].fillna("none"))
    return table.groupby("condition").agg(models=("status", "size"), verdicts=("status", tally), flags=("flag", tally))


def main():
    """Train what is missing, judge every model, and print the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="*", default=[*(d.name for d in DATASETS), *faults.GROUPS, *WORKFLOWS])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    scvi.settings.verbosity = logging.ERROR
    ve.settings.progress = False
    groups = [
        (
            d.name,
            d.tuning,
            map(functools.partial(case_of, d), filter(functools.partial(applies, d), RECIPES + RETRAINED)),
        )
        for d in DATASETS
    ]
    groups += [(name, False, make()) for name, make in faults.GROUPS.items()]
    groups += [(group, False, workflows.cases(name)) for group, name in WORKFLOWS.items()]
    training.CACHE.mkdir(parents=True, exist_ok=True)
    for name, tuning, cases in groups:
        if name in arguments.datasets:
            rows = [row for case in cases for row in judge(name, tuning, case, arguments.seeds)]
            pd.DataFrame(rows).to_csv(training.CACHE / f"{name}.csv", index=False)
    runs = pd.concat(pd.read_csv(path, keep_default_na=False) for path in sorted(training.CACHE.glob("*.csv")))
    in_workflows = runs["dataset"].isin(WORKFLOWS)
    print(
        "## Workflows",
        rates(runs[in_workflows]).to_markdown(),
        by_workflow(runs[in_workflows]).to_markdown(),
        sep="\n\n",
    )
    runs = runs[~in_workflows]
    simulated = runs["dataset"].isin([SIMULATED, *faults.GROUPS])
    kinds = np.select(
        [runs["tuning"], simulated], ["Data used to choose thresholds", "Simulated data"], "Other real data"
    )
    for kind, part in runs.groupby(kinds):
        print(f"\n## {kind}\n")
        print(rates(part).to_markdown(), faults_against_flags(part).to_markdown(), sep="\n\n")


if __name__ == "__main__":
    main()
