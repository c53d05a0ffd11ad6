"""How often `tl.perturb_response` passes and fails predictions whose worth is known, on public screens.

python -m benchmarks.perturbation_calibration [kang papalexi carpool] [--splits 20] [--out calls.csv]

Each split halves the held-out cells at random: one half is the truth, and the other a perfect prediction of it. The
baseline's error is clearly above noise if it exceeds the sampling variance of both halves together.
"""

import argparse
import warnings

import anndata as ad
import numpy as np
import pandas as pd

import vae_eval as ve
from benchmarks import real_data

KANG_TYPES = ["CD14 Mono", "CD16 Mono", "CD4 Naive T", "CD4 Memory T", "B", "CD8 T", "NK", "DC"]
SHARES = (0.0, 0.25, 0.5, 0.75)
FEWEST_IN_A_ROW = 50
NOISY_CELLS = 30


def logged(adata):
    """Return log1p of the counts per 10,000, dense."""
    counts = adata.to_df().to_numpy(np.float32)
    return ad.AnnData(np.log1p(1e4 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)), adata.obs, adata.var)


def as_cells(values, like, key):
    """Make predicted cells from arrays by perturbation, with the other columns of the first cell of `like`."""
    labels = np.repeat(list(values), [len(np.atleast_2d(rows)) for rows in values.values()])
    obs = like.obs.iloc[np.zeros(len(labels), int)].assign(**{key: labels}).reset_index(drop=True).rename(index=str)
    return ad.AnnData(np.vstack(list(values.values())).astype(np.float32), obs, like.var)


def baseline_of(verdict):
    """Return the best baseline's shifts as a table."""
    genes = verdict.per_gene.dropna(subset="baseline")
    return genes.pivot_table("baseline", "perturbation", "gene", fill_value=0.0)


def smoothed(shifts, training, rank=5):
    """Project shifts on the leading components of the training shifts."""
    basis = np.linalg.svd(training[shifts.columns].to_numpy(), full_matrices=False)[2][:rank]
    return pd.DataFrame(shifts.to_numpy() @ basis.T @ basis, shifts.index, shifts.columns)


def split_of_cells(counts, logs, key, held_out, is_held_out, is_control, rng, **options):
    """Yield (kind, prediction, verdict) for one split of a screen with cells."""
    labels = counts.obs[key].astype(str).to_numpy()
    second = pd.Series(rng.random(counts.n_obs)).groupby([labels, is_held_out, is_control]).rank(pct=True) <= 0.5
    taken, taken_controls = is_held_out & second.to_numpy(), is_control & second.to_numpy()
    names = sorted(set(labels[taken]))

    def judge(data, predictions, removed=taken):
        values = "log" if data is logs else "counts"
        if isinstance(predictions, dict):
            predictions = as_cells(predictions, data[taken], key)
        arguments = {"perturbation_key": key, "held_out": held_out, "values": values, "prediction_values": None}
        return ve.tl.perturb_response(data[~removed].copy(), predictions=predictions, **arguments, **options)

    for scale, data in {"counts": counts, "log": logs}.items():
        cells = {name: data[taken & (labels == name)].to_df().to_numpy() for name in names}
        controls = data[is_control].to_df().to_numpy()
        verdict = judge(data, data[taken].copy())
        yield "real", f"cells, {scale}", verdict
        both = taken | taken_controls
        yield "real", f"cells with their own controls, {scale}", judge(data, data[both].copy(), both)
        if sum(len(rows) >= FEWEST_IN_A_ROW for rows in cells.values()) > 0.8 * len(cells):
            rows = {name: rows.mean(axis=0) for name, rows in cells.items()}
            yield "real", f"one mean row, {scale}", judge(data, rows)
        yield "null", f"the controls, {scale}", judge(data, dict.fromkeys(names, controls[:500]))
        others = dict.fromkeys(names, data[taken_controls][:500].to_df().to_numpy())
        yield "null", f"independent controls, {scale}", judge(data, others, both)
        if not verdict.params["n_deciding"]:
            continue
        baseline = baseline_of(verdict).reindex(columns=data.var_names, fill_value=0.0)
        yield "null", f"the baseline, {scale}", judge(data, baseline)
        yield "null", f"the baseline with noise, {scale}", judge(data, baseline + rng.normal(0, 0.05, baseline.shape))
        columns = [key, *filter(None, [options.get("groupby")])]
        groups = data[~is_held_out].to_df().groupby([data.obs[c][~is_held_out] for c in columns], observed=True)
        means = groups.mean()[groups.size() >= 10]
        means = np.log1p(1e4 * means.div(means.sum(axis=1), axis=0)) if scale == "counts" else means
        training = (means.drop("control") - means.loc["control"]).dropna()
        yield "null", f"the baseline in 5 components, {scale}", judge(data, smoothed(baseline, training))
        small = baseline.abs().lt(baseline.abs().quantile(0.8, axis=1), axis=0)
        yield "null", f"the baseline's largest shifts, {scale}", judge(data, baseline.mask(small, 0))
        if scale == "counts":
            continue
        sample = controls[rng.choice(len(controls), NOISY_CELLS, replace=False)]
        profiles = {name: controls.mean(axis=0) + shift.to_numpy() for name, shift in baseline.iterrows()}
        noise = {
            "noisy cells": sample - controls.mean(axis=0),
            "cells whose noise cancels": sample - sample.mean(axis=0),
        }
        for title, residuals in noise.items():
            yield "null", f"the baseline as {title}", judge(data, {n: p + residuals for n, p in profiles.items()})
        for share in SHARES:
            mixed = {name: share * cells[name] + (1 - share) * profile for name, profile in profiles.items()}
            yield "mixture", share, judge(data, mixed)
        yield "mixture", 1.0, verdict


def kang(n_splits):
    """Hold out one stimulated cell type at a time, in 2,000 variable genes."""
    counts = real_data.read("kang2018_ifnb")
    counts = counts[:, ve.pp.variable_genes(counts)].copy()
    logs = logged(counts)
    for split in range(n_splits):
        for name in KANG_TYPES:
            inside, treated = (
                (counts.obs["cell_type"] == name).to_numpy(),
                (counts.obs["condition"] != "control").to_numpy(),
            )
            arguments = ("condition", [("stimulated", name)], inside & treated, inside & ~treated)
            for call in split_of_cells(counts, logs, *arguments, np.random.default_rng(split), groupby="cell_type"):
                yield (split, name), *call


def papalexi(n_splits):
    """Hold out a random half of the targets."""
    counts = real_data.read("papalexi2021_crispr")
    logs, labels = logged(counts), counts.obs["perturbation"]
    for split in range(n_splits):
        rng = np.random.default_rng(split)
        held_out = list(rng.permutation(sorted(set(labels) - {"control"}))[:12])
        masks = labels.isin(held_out).to_numpy(), (labels == "control").to_numpy()
        for call in split_of_cells(counts, logs, "perturbation", held_out, *masks, rng):
            yield (split, ""), *call


def carpool(n_splits):
    """Hold out a random half of the doubles. The data are shifts, measured in two halves of each double's cells."""
    adata = real_data.read("carpool2023_pseudobulk")
    halves = [adata.to_df(layer).set_axis(adata.obs["perturbation"].astype(str)) for layer in ("half1", "half2")]
    doubles = [label for label in halves[0].index if "+" in label]
    for split in range(n_splits):
        rng = np.random.default_rng(split)
        held_out = list(rng.permutation(doubles)[: len(doubles) // 2])
        truth, other = halves[split % 2], halves[1 - split % 2].loc[held_out]
        data = ad.AnnData(truth.to_numpy(), adata.obs, adata.var)

        def judge(predictions, data=data):
            return ve.tl.perturb_response(
                data, predictions=predictions, perturbation_key="perturbation", values="shifts"
            )

        verdict = judge(other)
        verdict.per_perturbation["noise"] = ((other - truth.loc[held_out]) ** 2).sum(axis=1) / 2
        verdict.per_perturbation["baseline_error"] -= verdict.per_perturbation["noise"]
        yield (split, ""), "real", "shifts of the other half", verdict
        sums = pd.DataFrame([truth.loc[label.split("+")].sum() for label in held_out], held_out)
        baseline = 0.7 * smoothed(sums, truth.drop(held_out), 10)
        nulls = {"no change": 0 * sums, "the sum of the singles": sums}
        nulls["the shrunk sum with noise"] = 0.7 * sums + rng.normal(0, 0.05, sums.shape)
        nulls |= {
            f"the shrunk sum in {k} components": 0.7 * smoothed(sums, truth.drop(held_out), k) for k in (5, 10, 20)
        }
        for title, predictions in nulls.items():
            yield (split, ""), "null", title, judge(predictions)
        for share in (*SHARES, 1.0):
            yield (split, ""), "mixture", share, judge(share * other + (1 - share) * baseline)


def summarise(calls):
    """Print the table of rates, and how often the mixtures are in order."""
    rows = {}
    for (screen, kind, title), part in calls[calls["kind"] != "mixture"].groupby(
        ["screen", "kind", "title"], sort=False
    ):
        clear = part[part["clear"]]
        rows[f"{screen}: {title}"] = {
            "calls": len(part),
            "pass": f"{(part['status'] == 'pass').mean():.0%}",
            "fail": f"{(part['status'] == 'fail').mean():.0%}",
            "called leakage": f"{part['leakage'].mean():.0%}",
            "mean skill": f"{part['skill'].mean():.2f}",
            "pass where clear": f"{(clear['status'] == 'pass').sum()} of {len(clear)}" if kind == "real" else "",
        }
    print(pd.DataFrame(rows).T.to_markdown())
    for screen, part in calls[calls["kind"] == "mixture"].groupby("screen", sort=False):
        skills = part.pivot_table("skill", ["split", "group"], "title").dropna()
        steps = skills.diff(axis=1).iloc[:, 1:]
        print(
            f"{screen}: mean skill by share of real cells {skills.mean().round(2).to_dict()}; "
            f"{(steps >= 0).to_numpy().mean():.0%} of {steps.size} steps are in order, "
            f"and the worst is {steps.min(axis=None):.2f}"
        )


def main():
    """Run the chosen screens."""
    screens = {screen.__name__: screen for screen in (kang, papalexi, carpool)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("screens", nargs="*", default=list(screens))
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--out", help="a CSV file for every call's result")
    arguments = parser.parse_args()
    ve.settings.progress = False
    warnings.simplefilter("ignore")
    calls = []
    for screen in arguments.screens:
        for (split, group), kind, title, verdict in screens[screen](arguments.splits):
            deciding = verdict.per_perturbation.query("decides")
            totals = deciding.reindex(columns=["error", "baseline_error", "noise"]).sum()
            call = {"screen": screen, "split": split, "group": group, "kind": kind, "title": title, **totals}
            call |= dict(zip(("skill", "low", "high"), verdict.estimates["skill"], strict=True))
            call |= {"status": verdict.status, "leakage": "leakage" in set(verdict.flags["flag"])}
            calls.append(call | {"clear": totals["baseline_error"] > 2 * totals["noise"]})
    table = pd.DataFrame(calls)
    if arguments.out:
        table.to_csv(arguments.out, index=False)
    summarise(table)


if __name__ == "__main__":
    main()
