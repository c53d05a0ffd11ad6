"""Each case's data and model. What is slow to make is kept on disk: delete the folder to make it anew."""

import os
from pathlib import Path

import anndata as ad
import numpy as np

import vae_eval as ve
from benchmarks import alignment, perturbation, scib

CACHE = Path(os.environ.get("VAE_EVAL_SWEEP_CACHE", Path(__file__).parents[1] / ".cache" / "sweep"))
_MOST_TRAINED_ON = 18_000


def _path(case, kind, *fields):
    return CACHE / f"{'-'.join(str(getattr(case, field)) for field in ('cells', *fields))}-{kind}"


def _save(path, write):
    """Put a file or folder in place whole, so that an interrupted run leaves no half of it."""
    CACHE.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{os.getpid()}.{path.name}")
    write(draft)
    draft.replace(path)


def counts_file(case):
    """Return the file of counts with overlapping cell types and a moderate batch effect."""
    path = _path(case, "counts.h5ad", "genes", "types", "batches")
    if not path.exists():
        sizes = {"n_types": case.types, "n_batches": case.batches}
        adata = ve.datasets.simulate_counts(case.cells, case.genes, **sizes, type_effect=0.25, batch_effect=0.25)
        _save(path, adata.write_h5ad)
    return path


def counts(case):
    """Read the counts, and add a latent whose types are as far apart in any number of dimensions."""
    adata, rng = ad.read_h5ad(counts_file(case)), np.random.default_rng(0)
    latent = rng.standard_normal((case.cells, case.dims), np.float32)
    for key, distance in (("cell_type", 4.5), ("batch", 0.5)):
        column = adata.obs[key].cat
        latent += np.float32(rng.normal(0, distance / case.dims**0.5, (len(column.categories), case.dims)))[
            column.codes
        ]
    adata.obsm["latent"] = latent
    return adata


def model_folder(case):
    """Return the folder of a scVI model, trained for a few hundred steps."""
    import scvi

    path = _path(case, "scvi", "genes", "types", "batches", "dims")
    if not path.exists():
        adata, scvi.settings.seed = counts(case), 0
        scvi.model.SCVI.setup_anndata(adata, batch_key="batch")
        model = scvi.model.SCVI(adata, n_latent=case.dims)
        share = min(0.9, _MOST_TRAINED_ON / case.cells)
        epochs = min(20, round(3 * _MOST_TRAINED_ON / (share * case.cells)))
        plan = {"n_epochs_kl_warmup": epochs, "lr": 0.005}
        model.train(max_epochs=epochs, train_size=share, plan_kwargs=plan, enable_progress_bar=False)
        _save(path, model.save)
    return path


def trained(case):
    """Return the counts and their model."""
    import scvi

    adata = counts(case)
    return adata, scvi.model.SCVI.load(model_folder(case), adata)


def screens(case):
    """Return a screen's real and predicted cells."""
    paths = [_path(case, f"{side}.h5ad", "genes", "perturbations") for side in ("real", "predicted")]
    if not all(path.exists() for path in paths):
        for path, adata in zip(paths, perturbation.screens(case.cells, case.genes, case.perturbations), strict=True):
            del adata.varm["shifts"]
            _save(path, adata.write_h5ad)
    return [ad.read_h5ad(path) for path in paths]


def integrated(case):
    """Return the latent of the scIB benchmark."""
    return scib.latent(case.cells, case.dims, case.types, case.batches)


def paired(case):
    """Return the clustered pairs of the alignment benchmark."""
    return alignment.paired_blobs(case.cells, case.dims, 2.0, case.types)


def results_file(case, tool):
    """Name the file in which a tool's latest run left its result for the plots and reports."""
    return _path(case, f"{tool}.h5ad", *case._fields[1:])


def keep_results(case, tool, data):
    """Save the stored results without the cells."""
    _save(results_file(case, tool), ad.AnnData(uns={"vae_eval": data.uns["vae_eval"]}).write_h5ad)
