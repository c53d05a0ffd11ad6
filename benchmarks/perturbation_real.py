"""The figures and verdicts of docs/validation.md on public and simulated screens.

python -m benchmarks.perturbation_real [norman carpool papalexi kang norman_cells simulated] [--plots FOLDER]
"""

import argparse
import logging
import time
from pathlib import Path

import numpy as np
import pandas as pd

import vae_eval as ve
from benchmarks import real_data

KEY = {"perturbation_key": "perturbation"}


def table_of(adata):
    """Return rows that are shifts as perturbations × genes."""
    return adata.to_df().set_axis(adata.obs["perturbation"].astype(str))


def doubles(name):
    """Score the sum of the singles against half of a pseudobulk screen's doubles."""
    adata = real_data.read(name)
    shifts = table_of(adata)
    pairs = [label for label in shifts.index if "+" in label and set(label.split("+")) <= set(shifts.index)]
    sums = pd.DataFrame([shifts.loc[pair.split("+")].sum() for pair in pairs], pairs)
    everything = ve.tl.perturb_response(adata, predictions=sums, values="shifts", **KEY)
    print(f"additive, median r over all {len(pairs)} doubles: {everything.baselines['median_pearson']['additive']:.3f}")
    ve.pp.hold_out_perturbations(adata, scheme="doubles", share=0.5, **KEY)
    yield "sum of the singles", adata, ve.tl.perturb_response(adata, predictions=sums, values="shifts", **KEY)


def norman():
    """Also compare the interaction fit with the authors' own."""
    yield from doubles("norman2019_pseudobulk_lfc")
    shifts, fits = (
        table_of(real_data.read("norman2019_pseudobulk_lfc")),
        pd.read_csv(real_data.FOLDER / "norman2019_gi_fits.csv.gz"),
    )
    members = fits["name"].str.split("_", expand=True)
    labels = members.apply(lambda pair: "+".join(sorted(pair)), axis=1)
    found = labels.isin(shifts.index) & members.isin(list(shifts.index)).all(axis=1)
    ours = ve.metrics.interaction_fit(*(shifts.loc[column[found]] for column in (members[0], members[1], labels)))
    for mine, theirs in {"c1": "ts_coef_first", "c2": "ts_coef_second", "magnitude": "ts_norm2"}.items():
        r = np.corrcoef(ours[mine], fits[theirs][found])[0, 1]
        print(f"{mine} against the authors' over {found.sum()} pairs: r = {r:.2f}")


def carpool():
    """Score the doubles of the Cas13d screen."""
    yield from doubles("carpool2023_pseudobulk")


def norman_cells():
    """Draw cells around Norman's measured shifts, at Norman's size, and train the CVAE without half of the doubles."""
    shifts = table_of(real_data.read("norman2019_pseudobulk_lfc"))
    cells = ve.datasets.simulate_screen(shifts=shifts, n_cells=430, n_controls=10_000, library=3000)
    ve.pp.hold_out_perturbations(cells, scheme="doubles", share=0.5, **KEY)
    start = time.perf_counter()
    model = ve.models.CVAE.train(cells, **KEY)
    trained = time.perf_counter()
    verdict = ve.tl.perturb_response(cells, model, **KEY)
    print(f"{cells.n_obs:,} cells: trained in {trained - start:.1f} s, judged in {time.perf_counter() - trained:.1f} s")
    yield "CVAE", cells, verdict


def papalexi():
    """Hold out the measured targets, half at a time: the CVAE has no embedding for the others."""
    adata = real_data.read("papalexi2021_crispr")
    targets = sorted(set(adata.obs["perturbation"]) & set(adata.var_names))
    for fold in range(2):
        ve.pp.hold_out_perturbations(adata, scheme="singles", held_out=targets[fold::2], **KEY)
        model = ve.models.CVAE.train(adata, batch_key="replicate", **KEY)
        yield (
            f"CVAE without {', '.join(targets[fold::2])}",
            adata,
            ve.tl.perturb_response(adata, model, replicate_key="replicate", **KEY),
        )


def kang():
    """Hold out one stimulated cell type at a time."""
    import scvi

    scvi.settings.verbosity, scvi.settings.seed = logging.ERROR, 0
    adata = real_data.variable_genes(real_data.read("kang2018_ifnb"))
    keys = {"perturbation_key": "condition", "groupby": "cell_type"}
    for cell_type in ("B", "CD14 Mono"):
        ve.pp.hold_out_perturbations(adata, scheme="cell_type", held_out=[("stimulated", cell_type)], **keys)
        train = adata[adata.obs["split"] == "train"].copy()
        scvi.model.SCVI.setup_anndata(train, batch_key="condition")
        model = scvi.model.SCVI(train, gene_likelihood="nb")
        model.train(100, enable_progress_bar=False, plan_kwargs={"n_epochs_kl_warmup": 25})
        yield f"scVI without stimulated {cell_type}", adata, ve.tl.perturb_response(adata, model, **keys)
        model = ve.models.CVAE.train(adata, perturbation_key="condition")
        yield f"CVAE without stimulated {cell_type}", adata, ve.tl.perturb_response(adata, model, **keys)


def simulated():
    """Judge the true effects and the CVAE on planted structure."""
    cells = ve.datasets.simulate_screen()
    for scheme in ("doubles", "singles"):
        ve.pp.hold_out_perturbations(cells, scheme=scheme, **KEY)
        yield f"true effects, {scheme}", cells, ve.tl.perturb_response(cells, predictions=cells.varm["shifts"].T, **KEY)
        model = ve.models.CVAE.train(cells, embeddings="embedding", **KEY)
        yield f"CVAE, {scheme}", cells, ve.tl.perturb_response(cells, model, **KEY)


def report(title, verdict):
    """Print a verdict with its scores and baselines."""
    scores, skill = verdict.scores, verdict.estimates["skill"]
    print(f"\n{title}: {verdict.status}, flags {list(verdict.flags['flag'])}, {verdict.params['n_deciding']} deciding")
    shown = scores[[prefix + name for name in ("r2", "pearson") for prefix in ("", "baseline_", "ceiling_")]]
    print(f"skill {skill.value:.2f} ({skill.low:.2f} to {skill.high:.2f});", shown.round(2).to_dict())
    print(verdict.tables.get("baselines", pd.DataFrame()).round(2), flush=True)


def main():
    """Run the chosen screens."""
    screens = {screen.__name__: screen for screen in (norman, carpool, papalexi, kang, norman_cells, simulated)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("screens", nargs="*", default=list(screens), help=f"any of {', '.join(screens)}")
    parser.add_argument("--plots", type=Path, help="a folder for the plots")
    arguments = parser.parse_args()
    ve.settings.progress = False
    for name in arguments.screens:
        for place, (title, adata, verdict) in enumerate(screens[name]()):
            report(f"{name}, {title}", verdict)
            plots = ["shift", "perturbations"] + ["interactions"] * ("interactions" in verdict.tables)
            for plot in plots if arguments.plots else ():
                getattr(ve.pl, plot)(adata).figure.savefig(arguments.plots / f"{name}_{place}_{plot}.png", dpi=110)


if __name__ == "__main__":
    main()
