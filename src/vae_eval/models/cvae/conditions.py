"""What the CVAE is conditioned on: sets of targets, and an embedding of each target."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from anndata import AnnData

from vae_eval._on_disk import loaded
from vae_eval.data.labels import encode
from vae_eval.data.names import listing, lookup
from vae_eval.data.perturbations import Naming, Targets
from vae_eval.data.scale import log_normalise
from vae_eval.data.storage.matrix import Block, dense
from vae_eval.kernels.group_sums import PROFILE_TOTAL
from vae_eval.models.counterfactual import TargetSets

_COEXPRESSION_DIMENSIONS = 10


@dataclass(frozen=True)
class Vocabulary(TargetSets):
    """The targets that the CVAE has a row for: first those that it was trained on, then those with an embedding."""

    names: pd.Index = field(kw_only=True)
    naming: Naming = field(kw_only=True)

    def values(self, column: pd.Series) -> np.ndarray:
        """Give each cell the rows of its targets, padded with 0. A cell with no label is read as a control."""
        labels = encode(column, f"values of obs[{self.key!r}]")
        return self.rows([*map(self.naming.targets, labels.names), ()])[labels.codes]

    def rows(self, perturbations: list[Targets]) -> np.ndarray:
        """Give each perturbation the rows of its targets. Unknown targets share the last row."""
        lengths = np.array([len(targets) for targets in perturbations])
        indices = self.names.get_indexer(pd.Index([target for targets in perturbations for target in targets], object))
        rows = np.zeros((len(perturbations), max(1, lengths.max())), np.int64)
        rows[np.arange(rows.shape[1]) < lengths[:, None]] = np.where(indices < 0, len(self.names), indices) + 1
        return rows

    def skip_reason(self, targets: Targets) -> str:
        """Name the targets that have no row."""
        unknown = [target for target in targets if target not in self.names]
        return f"the model was not trained on {listing(unknown)} and has no embedding for it" if unknown else ""


def given_embeddings(adata: AnnData, embeddings: pd.DataFrame | str) -> pd.DataFrame:
    """Check a table of genes × dimensions, or fetch it from `varm`."""
    if isinstance(embeddings, str):
        embeddings = pd.DataFrame(dense(loaded(lookup(adata.varm, embeddings, "adata.varm"))), adata.var_names)
    if not isinstance(embeddings, pd.DataFrame):
        raise TypeError("embeddings must be a DataFrame with a row for each gene name, or a key of adata.varm.")
    table = embeddings.dropna(how="all")
    numeric = all(map(pd.api.types.is_numeric_dtype, table.dtypes))
    if table.empty or table.index.has_duplicates or not numeric or not np.isfinite(table.to_numpy(float)).all():
        raise ValueError("embeddings must hold one row of finite numbers for each gene. Drop repeated or broken rows.")
    return table.set_axis(table.index.astype(str))


def coexpression(sample: Block, genes: pd.Index) -> pd.DataFrame:
    """Embed each gene that varies by its loadings on the leading components of some scaled, log-normalised cells."""
    values = torch.from_numpy(dense(log_normalise(sample, PROFILE_TOTAL)))
    varies = values.std(dim=0) > 0
    scaled = (values - values.mean(dim=0))[:, varies] / values.std(dim=0)[varies]
    _, singular_values, loadings = torch.svd_lowrank(scaled, min(_COEXPRESSION_DIMENSIONS, *scaled.shape), niter=4)
    return pd.DataFrame((loadings * singular_values).numpy(), genes[varies.numpy()])
