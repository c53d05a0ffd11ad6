"""References that lack one cell type or none, and the queries that are mapped onto them. Embeddings are cached."""

import functools
from dataclasses import dataclass
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.metrics import precision_recall_fscore_support
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier

from benchmarks import real_data

CACHE = Path(__file__).parents[1] / ".cache" / "mapping"
N_GENES, REFERENCE_CELLS, QUERY_CELLS = 500, 1500, 800
FEWEST_CELLS = 20
COMPLETE = "complete"
ARCHES = {"use_layer_norm": "both", "use_batch_norm": "none", "encode_covariates": True, "dropout_rate": 0.2}
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "auto", "devices": 1}


@dataclass(frozen=True)
class Atlas:
    """A data set whose `others` are batches from another study. The rule is chosen on `tuning` sets alone."""

    name: str
    file: str
    tuning: bool
    label: str = "cell_type"
    batch: str | None = None
    others: tuple[str, ...] = ()


ATLASES = {
    atlas.name: atlas
    for atlas in (
        Atlas("pbmc_to_kang", "pbmc_3studies", True, batch="batch", others=("kang2018",)),
        Atlas("pbmc_to_zheng", "pbmc_3studies", True, batch="batch", others=("zheng2017",)),
        Atlas("zheng", "pbmc_zheng2017_facs", True, "cell_type_coarse"),
        Atlas("pbmc3k", "pbmc3k", True),
        Atlas("cellbench", "cellbench_lung_lines", False, "cell_line", "batch", ("dropseq",)),
        Atlas("pancreas", "pancreas_5tech", False, batch="batch", others=("smartseq2",)),
        Atlas("citeseq", "citeseq_pbmc10k_rna_protein", False),
        Atlas("teaseq", "teaseq_pbmc_rna_protein", False),
        Atlas("snare", "snare_cortex_rna_atac", False),
    )
}


@functools.cache
def cells(atlas):
    """Return the counts, with each cell's `role`: "reference", or a query from the "same" study or an "other"."""
    data = real_data.read(atlas.file)
    adata = data if isinstance(data, ad.AnnData) else data["rna"]
    adata = adata[np.random.default_rng(0).permutation(adata.n_obs)]
    batch = adata.obs[atlas.batch].to_numpy(str) if atlas.batch else np.full(adata.n_obs, "study")
    own, other = (np.flatnonzero(np.isin(batch, atlas.others) == side) for side in (False, True))
    n_reference = min(REFERENCE_CELLS, round(0.65 * len(own)))
    role = np.full(adata.n_obs, "", object)
    role[own[:n_reference]] = "reference"
    role[own[n_reference:][:QUERY_CELLS]], role[other[:QUERY_CELLS]] = "same", "other"
    batch = np.where(role == "same", np.char.add(batch, " again"), batch)
    labels = [label.split(".")[0] for label in adata.obs[atlas.label]]  # TEA-seq names lineages before the dot
    obs = pd.DataFrame({"role": role, "batch": batch, "cell_type": labels})
    return ad.AnnData(adata.X, obs.set_axis(adata.obs_names), adata.var[[]])[role != ""].copy()


def log_values(adata):
    """Return log1p of counts per 10,000."""
    counts = adata.X.toarray()
    return np.log1p(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1) * 1e4)


@functools.cache
def well_separated(atlas):
    """Name the types that 15 neighbours in the complete reference's PCA find with precision and recall of 0.9."""
    adata = cells(atlas)
    reference = real_data.variable_genes(adata[adata.obs["role"] == "reference"], N_GENES)
    labels = reference.obs["cell_type"].to_numpy(str)
    components = PCA(30, random_state=0).fit_transform(log_values(reference))
    predicted = cross_val_predict(KNeighborsClassifier(15), components, labels, cv=KFold(10))
    types = np.unique(labels)
    precision, recall, *_ = precision_recall_fscore_support(
        labels, predicted, labels=types, average=None, zero_division=0
    )
    in_query = pd.crosstab(adata.obs["cell_type"], adata.obs["role"]).drop(columns="reference").max(axis=1)
    return [str(name) for name in types[np.minimum(precision, recall) >= 0.9] if in_query[name] >= FEWEST_CELLS]


def without(atlas, left_out):
    """Drop one type from the reference, and keep the genes that vary in what is left of it."""
    adata = cells(atlas)
    adata = adata[(adata.obs["role"] != "reference") | (adata.obs["cell_type"] != left_out)]
    adata = adata[:, real_data.variable_genes(adata[adata.obs["role"] == "reference"], N_GENES).var_names]
    return adata[adata.X.sum(axis=1).A1 > 0].copy()


def with_few(atlas, kept, n_cells):
    """Leave only `n_cells` of one type in the reference, and make all its other cells part of the query."""
    adata = without(atlas, COMPLETE)
    adata = adata[adata.obs["role"] != "other"].copy()
    place = (adata.obs["cell_type"] == kept).cumsum().where(adata.obs["cell_type"] == kept)
    adata.obs["role"] = adata.obs["role"].astype(str).mask(place <= n_cells, "reference").mask(place > n_cells, "same")
    adata.obs["batch"] = adata.obs["role"]
    adata.obsm["latent"] = projected(adata, (adata.obs["role"] == "reference").to_numpy())
    return adata


def projected(adata, in_reference):
    """Project all cells onto the reference's principal components, as scanpy's `ingest` does."""
    values = log_values(adata)
    return PCA(30, random_state=0).fit(values[in_reference]).transform(values)


def trained(model, steps, weight_decay):
    """Minimise the module's own loss as `model.train` does, without the trainer, which doubles the time."""
    import torch

    if torch.cuda.is_available():
        model.to_device("cuda")
    module = model.module.train()
    (tensors,) = model._make_data_loader(model.adata, batch_size=model.adata.n_obs)
    tensors = {name: values.to(module.device) for name, values in tensors.items()}
    free = [weight for weight in module.parameters() if weight.requires_grad]
    optimiser = torch.optim.Adam(free, 4e-3, eps=0.01, weight_decay=weight_decay, fused=True)
    for step in range(steps):
        rows = torch.randint(model.adata.n_obs, (128,))
        warmed_up = {"kl_weight": min(1.0, 3 * step / steps)}
        loss = module({name: values[rows] for name, values in tensors.items()}, loss_kwargs=warmed_up)[2].loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    module.eval()
    model.is_trained = True
    return model


def query_model(adata, in_reference, *, labelled=False):
    """Train scVI, or scANVI on top of it, on the reference, and then map the query with scArches."""
    import scvi
    import torch

    scvi.settings.seed = 0
    torch.set_flush_denormal(True)
    torch.distributions.Distribution.set_default_validate_args(False)
    reference, query = adata[in_reference].copy(), adata[~in_reference].copy()
    scvi.model.SCVI.setup_anndata(reference, batch_key="batch")
    model = trained(scvi.model.SCVI(reference, gene_likelihood="nb", **ARCHES), 700, 1e-6)
    if labelled:
        model = scvi.model.SCANVI.from_scvi_model(model, "Unknown", "cell_type")
        model.train(15, **QUIET)
        query.obs["cell_type"] = "Unknown"
    return trained(type(model).load_query_data(query, model), 200, 0.0)


def embedded(atlas, left_out, method, *, train=True):
    """Return the cells with their embedding by "pca", "scvi" or "scanvi" in `X`, or `None` if it needs training."""
    path = CACHE / atlas.name / f"{method}_{left_out.replace('/', '_')}.h5ad"
    if path.exists():
        return ad.read_h5ad(path)
    if not train and method != "pca":
        return None
    adata = without(atlas, left_out)
    in_reference = (adata.obs["role"] == "reference").to_numpy()
    if method == "pca":
        latent = projected(adata, in_reference)
    else:
        latent = query_model(adata, in_reference, labelled=method == "scanvi").get_latent_representation(adata)
    path.parent.mkdir(parents=True, exist_ok=True)
    ad.AnnData(latent.astype(np.float32), adata.obs[["role", "batch", "cell_type"]]).write_h5ad(path)
    return ad.read_h5ad(path)
