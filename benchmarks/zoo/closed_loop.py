"""Follow each faulty model's advice to the letter, and count the models that are then rid of their red flag.

Run as `python -m benchmarks.zoo.closed_loop`. The lines that a verdict prints are executed as they are, twice at most.
Each round is recorded as it ends, so an interrupted run resumes. `--summary` only prints what is recorded.
"""

import argparse
import contextlib
import json
import logging
import multiprocessing
import os
import traceback
import warnings
from pathlib import Path

import pandas as pd

from benchmarks.zoo.recipes import DATASETS, RECIPES, SIMULATED, STOPPED_EARLY, applies

RECORDS = Path(__file__).parents[1] / ".cache" / "closed_loop"
ROUNDS = 2
RANK = {"fail": 0, "inconclusive": 1, "tie": 2, "pass": 3}
# A twist is no fault of training: any new model would be rid of it.
FAULTY = (STOPPED_EARLY, *(r for r in RECIPES if (r.fault or r.name == "poisson") and not r.twist))


def recorded(path):
    """Read the rounds of one model."""
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def faults(verdict):
    """Name the red flags and, as a fault of its own, an unfinished warm-up."""
    warm_up = verdict.checks.query("check == 'kl_warmup' and status == 'fail'")
    return [*verdict.flags["flag"], *warm_up["check"]]


def is_finished(rounds):
    """Say whether there is nothing left to try: no advice, no fault after a round, or no round."""
    return bool(rounds) and (
        not rounds[-1]["code"] or len(rounds) > ROUNDS or (len(rounds) > 1 and not rounds[-1]["faults"])
    )


def follow(job):
    """Judge one model of the zoo, and train again as advised."""
    dataset, recipe, folder = job
    path = folder / f"{dataset.name}.{recipe.name}.jsonl"
    if is_finished(rounds := recorded(path)):
        return
    import scvi

    import vae_eval as ve
    from benchmarks.zoo.__main__ import case_of

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    ve.settings.progress = False
    case = case_of(dataset, recipe)
    names = {"scvi": scvi, "ve": ve, "adata": case.adata, "model": case.model}
    for line in "\n".join(row["code"] for row in rounds[:-1]).splitlines():
        if line.startswith("ve.pp.split("):  # all that an earlier round leaves behind
            exec(line, names)
    while not is_finished(rounds):
        if rounds:
            scvi.settings.seed = len(rounds)
            with open(os.devnull, "w") as null, contextlib.redirect_stdout(null), contextlib.redirect_stderr(null):
                exec(rounds[-1]["code"], names)
        verdict = ve.tl.gates(names["adata"], names["model"], **case.options)
        row = {"dataset": dataset.name, "recipe": recipe.name, "round": len(rounds), "status": verdict.status}
        row |= {"faults": faults(verdict), "complete": "molecules" in verdict.parts, "code": verdict.code}
        row |= {"mixing": verdict.scores.get("mixing.within_label_mixing"), "printout": str(verdict)}
        rounds.append(row)
        with path.open("a") as file:
            print(json.dumps(row), file=file)
        print(*(row[name] for name in ("dataset", "recipe", "round", "status", "faults")), flush=True)


def attempt(job):
    """Let the other models go on where one meets an error."""
    try:
        follow(job)
    except Exception:  # noqa: BLE001
        print(job[0].name, job[1].name, traceback.format_exc(), flush=True)


def outcome(rounds):
    """Sum up one model. A fault counts as gone only in a verdict that ran all gates."""
    first, *later = rounds
    rid = [row["complete"] and not set(first["faults"]) & set(row["faults"]) for row in later]
    return {
        "dataset": first["dataset"],
        "recipe": first["recipe"],
        "path": " > ".join(" ".join([row["status"], *row["faults"]]) for row in rounds),
        "flagged": bool(first["faults"]),
        "retrained": bool(later),
        "rid_1": any(rid[:1]),
        "rid_2": bool(rid) and rid[-1],
        "clean": bool(later) and not later[-1]["faults"],
        "worse": any(RANK[row["status"]] < RANK[first["status"]] for row in later),
        "finished": is_finished(rounds),
    }


def summarise(folder):
    """Print each model's path, and the rates by kind of data."""
    models = pd.DataFrame([outcome(recorded(path)) for path in sorted(folder.glob("*.jsonl"))])
    if models.empty:
        return print("Nothing is recorded yet.")
    kinds = {d.name: "Data used to choose" if d.tuning else "Other real data" for d in DATASETS}
    print(models[["dataset", "recipe", "path", "finished"]].to_string(index=False))
    for kind, part in models.groupby(models["dataset"].map(kinds | {SIMULATED: "Simulated data"})):
        flagged = part[part["flagged"] & (part["retrained"] | part["finished"])]
        counts = {
            "Faulty models that are flagged": part["flagged"],
            "Rid of their flags after one round": flagged["rid_1"],
            "Rid of their flags after two": flagged["rid_2"],
            "With no flag of any kind in the end": flagged["clean"],
            "Retrained models with a worse status": part["worse"][part["retrained"]],
            "Unfinished": ~part["finished"],
        }
        print(f"\n## {kind}\n", *(f"{name}: {marks.sum()} of {len(marks)}" for name, marks in counts.items()), sep="\n")


def main():
    """Run the loop on the chosen models, in the order given, and print the summary."""
    datasets, recipes = ({each.name: each for each in table} for table in (DATASETS, FAULTY))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="+", choices=datasets, default=list(datasets))
    parser.add_argument("--recipes", nargs="+", choices=recipes, default=list(recipes))
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--records", type=Path, default=RECORDS)
    parser.add_argument("--summary", action="store_true")
    arguments = parser.parse_args()
    arguments.records.mkdir(parents=True, exist_ok=True)
    jobs = [
        (datasets[dataset], recipes[recipe], arguments.records)
        for dataset in arguments.datasets
        for recipe in arguments.recipes
        if applies(datasets[dataset], recipes[recipe]) and not arguments.summary
    ]
    if jobs:
        with multiprocessing.get_context("spawn").Pool(arguments.processes) as pool:
            list(pool.imap_unordered(attempt, jobs))
    summarise(arguments.records)


if __name__ == "__main__":
    main()
