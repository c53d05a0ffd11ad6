"""Two small scVI models of real blood cells, one sound and one collapsed."""

from collections.abc import Iterator

import vae_eval as ve
from vae_eval.models.saved import import_scvi
from vae_eval.results import Verdict

_EPOCHS = 60
# Of only 700 cells, 30% are needed to make the intervals on held-out cells narrow enough to decide.
_TRAIN_SIZE = 0.7
_MODELS = {"A sound model": 1, "A collapsed model: the same, with its KL term weighted 100 times": 100}


def verdicts() -> Iterator[tuple[str, Verdict]]:
    """Train and judge each model in turn, and yield its description and its verdict."""
    scvi = import_scvi()
    scvi.settings.num_threads = 1  # more gain nothing at this size, and on a busy machine they wait for each other
    adata = ve.datasets.pbmc()
    scvi.model.SCVI.setup_anndata(adata)
    for description, kl_weight in _MODELS.items():
        scvi.settings.seed = 0
        model = scvi.model.SCVI(adata, n_hidden=64, n_latent=6, gene_likelihood="nb")
        model.train(
            _EPOCHS,
            accelerator="cpu",
            train_size=_TRAIN_SIZE,
            check_val_every_n_epoch=1,
            plan_kwargs={"lr": 5e-3, "n_epochs_kl_warmup": _EPOCHS // 4, "max_kl_weight": kl_weight},
            enable_progress_bar=False,
        )
        yield description, ve.tl.gates(adata, model)
