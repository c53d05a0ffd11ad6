"""What is timed: every tool, plot and report, each with its input and the variations that affect it."""

import contextlib
import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import anndata as ad
import matplotlib.pyplot as plt

import vae_eval as ve
from benchmarks import alignment, perturbation, scib
from benchmarks.sweep import inputs
from benchmarks.sweep.cases import SIZES


class Job(NamedTuple):
    """A call. `load(case)` gives the arguments of `call`, outside the timing.

    A job with a `source` reads the result that the job of that name stored.
    """

    load: Callable
    call: Callable
    varied: tuple[str, ...] = ()
    source: str | None = None
    sizes: tuple[int, ...] | None = None

    def covers(self, case):
        """Tell whether the job is run on this case."""
        return case.varied in ("base", *self.varied) and (self.sizes is None or case.cells in self.sizes)


def _alone(load):
    return lambda case: [load(case)]


def _of_latent(tool):
    return lambda adata: getattr(ve.tl, tool)(adata, use_rep="latent")


def _gates(adata, model):
    verdict = ve.tl.gates(adata, model, stop_early=False)
    assert {"intrinsic", "probe", "cluster", "mixing"} <= verdict.parts.keys()
    assert verdict.scores[["intrinsic.iwae", "intrinsic.frechet"]].notna().all()
    return verdict


def _mapping(adata):
    return ve.tl.mapping(adata, query_key="batch", query="batch_0", use_rep="latent")


def _command_line(data, model):
    from vae_eval.cli import main

    try:
        with contextlib.redirect_stdout(io.StringIO()):
            main(["gates", str(data), "--model", str(model)])
    except SystemExit as stop:
        assert stop.code in (0, 1, 3), "the command gave no verdict"


def _labels(case):
    adata = inputs.integrated(case)
    return adata.obsm["latent"], adata.obsm["before"], adata.obs["label"], adata.obs["batch"]


def _reading(source, call, *varied):
    return Job(lambda case: [ad.read_h5ad(inputs.results_file(case, source))], call, varied, source)


def _plot(name):
    def draw(adata):
        figure = getattr(ve.pl, name)(adata).figure
        figure.savefig(io.BytesIO(), format="png")
        plt.close(figure)

    return draw


def _report(suffix):
    def write(adata):
        with tempfile.TemporaryDirectory() as folder:
            ve.report(adata, Path(folder) / f"report.{suffix}")

    return write


_LATENT = ("dims", "types", "batches")
_SCREEN = ("genes", "perturbations")
_counts, _paired = _alone(inputs.counts), _alone(inputs.paired)

JOBS = {
    "tl.gates": Job(inputs.trained, _gates, ("genes", *_LATENT)),
    "tl.intrinsic": Job(inputs.trained, lambda adata, model: ve.tl.intrinsic(adata, model), ("genes", *_LATENT)),
    "tl.molecules": Job(inputs.trained, lambda adata, model: ve.tl.molecules(adata, model), ("genes", *_LATENT)),
    "tl.differential": Job(inputs.trained, lambda adata, model: ve.tl.differential(adata, model), ("genes", "types")),
    "tl.misfit": Job(inputs.trained, lambda adata, model: ve.tl.misfit(adata, model), ("genes", *_LATENT)),
    "tl.probe": Job(_counts, _of_latent("probe"), ("genes", "dims", "types")),
    "tl.cluster": Job(_counts, _of_latent("cluster"), ("genes", "dims", "types")),
    "tl.mixing": Job(_counts, _of_latent("mixing"), ("genes", *_LATENT)),
    "tl.mapping": Job(_counts, _mapping, ("genes", *_LATENT)),
    "tl.scib": Job(_alone(inputs.integrated), scib.ours, _LATENT),
    "tl.perturb_response": Job(inputs.screens, perturbation.judge, _SCREEN),
    "tl.align": Job(_paired, lambda mdata: alignment.ours(mdata, False), ("dims", "types")),
    "tl.compare": Job(
        inputs.trained, lambda adata, model: ve.tl.compare(adata, {"scVI": model, "other": "latent"}), _LATENT
    ),
    "pp.split": Job(_counts, lambda adata: ve.pp.split(adata, stratify=["cell_type", "batch"]), ("types", "batches")),
    "pp.variable_genes": Job(_counts, lambda adata: ve.pp.variable_genes(adata), ("genes",)),
    "pp.hold_out_perturbations": Job(
        inputs.screens,
        lambda real, _: ve.pp.hold_out_perturbations(real, perturbation_key=perturbation.KEY, scheme="doubles"),
        ("perturbations",),
    ),
    "metrics.ari": Job(_labels, lambda _, __, labels, batches: ve.metrics.ari(labels, batches), ("types", "batches")),
    "metrics.frechet": Job(_labels, lambda first, second, *_: ve.metrics.frechet(first, second), ("dims",)),
    "metrics.ilisi": Job(_labels, lambda points, _, __, batches: ve.metrics.ilisi(points, batches), _LATENT),
    "metrics.foscttm": Job(_paired, lambda mdata: ve.metrics.foscttm(mdata["rna"].X, mdata["atac"].X), ("dims",)),
    "metrics.discrimination": Job(
        inputs.screens, lambda *sides: perturbation.shared_scores(*sides, perturbation.CELL_EVAL2_TOTAL), _SCREEN
    ),
    "cli.gates": Job(
        lambda case: (inputs.counts_file(case), inputs.model_folder(case)), _command_line, sizes=SIZES[:1]
    ),
    "pl.gates": _reading("tl.gates", _plot("gates")),
    "pl.training": _reading("tl.gates", _plot("training")),
    "pl.mean_variance": _reading("tl.gates", _plot("mean_variance"), "genes"),
    "pl.probe": _reading("tl.gates", _plot("probe"), "types"),
    "pl.mixing": _reading("tl.gates", _plot("mixing"), "types", "batches"),
    "pl.latent": _reading("tl.gates", _plot("latent"), "dims"),
    "pl.misfit": _reading("tl.misfit", _plot("misfit"), "genes", "types"),
    "pl.mapping": _reading("tl.mapping", _plot("mapping"), "types"),
    "pl.perturbations": _reading("tl.perturb_response", _plot("perturbations"), "perturbations"),
    "pl.shift": _reading("tl.perturb_response", _plot("shift"), *_SCREEN),
    "pl.interactions": _reading("tl.perturb_response", _plot("interactions"), "perturbations"),
    "pl.align": _reading("tl.align", _plot("align"), "types"),
    "pl.scib": _reading("tl.scib", _plot("scib")),
    "pl.compare": _reading("tl.compare", _plot("compare")),
    "report.html of gates": _reading("tl.gates", _report("html"), "genes", "types", "batches"),
    "report.json of gates": _reading("tl.gates", _report("json"), "genes", "types", "batches"),
    "report.html of a screen": _reading("tl.perturb_response", _report("html"), *_SCREEN),
    "report.json of a screen": _reading("tl.perturb_response", _report("json"), *_SCREEN),
}
SOURCES = {job.source for job in JOBS.values()}
