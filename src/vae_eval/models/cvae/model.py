"""The reference CVAE and its adapter."""

import inspect
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
import safetensors.torch
import torch
from torch import Tensor
from torch.distributions import Distribution

from vae_eval._call import one_call
from vae_eval._docs import shared_params
from vae_eval.data.io.drafts import replacing
from vae_eval.data.labels import encode
from vae_eval.data.names import listing, obs_column, positions
from vae_eval.data.perturbations import Control, Naming, read_perturbations
from vae_eval.data.splits import read_split
from vae_eval.data.storage.matrix import Matrix
from vae_eval.kernels.group_sums import GroupSums
from vae_eval.models.cvae.conditions import Vocabulary, coexpression, given_embeddings
from vae_eval.models.cvae.network import Network, Response
from vae_eval.models.cvae.prediction import counterfactual_cells
from vae_eval.models.cvae.response import fit_response
from vae_eval.models.cvae.training import choose_epochs, optimise
from vae_eval.models.history import tidy_history
from vae_eval.models.inputs import Inputs
from vae_eval.models.interface import Adapter, Batch, Covariate, Modality, Training
from vae_eval.models.likelihood import Counts, Likelihood
from vae_eval.models.runtime import sharing
from vae_eval.results.recipe import Recipe, Setting

WEIGHTS_FILE = "weights.safetensors"
DESCRIPTION_FILE = "cvae.json"

_FORMAT = 1
_FEWEST_CELLS = 20
_VALIDATION_SHARE = 0.1
_COEXPRESSION_CELLS = 2000


class CVAE(Adapter):
    """A small conditional VAE with a negative binomial decoder. Make one with :meth:`train` or :meth:`load`.

    It conditions on sets of perturbed genes, so it can decode a double from its singles, and on gene embeddings,
    so it can attempt unseen singles. Without perturbations it is a plain VAE, with an optional batch.

    Examples
    --------
    >>> ve.pp.hold_out_perturbations(screen, perturbation_key="perturbation", scheme="doubles")
    >>> model = ve.models.CVAE.train(screen, perturbation_key="perturbation", epochs=5)
    >>> verdict = ve.tl.perturb_response(screen, model, perturbation_key="perturbation")
    """

    name = "CVAE"
    module: Network

    may_read_labels = False
    thread_safe = True

    def __init__(self, config: Mapping[str, Any], names: Mapping[str, Any]) -> None:
        if not isinstance(config, Mapping):
            raise TypeError("Make a CVAE with CVAE.train(adata, ...) or CVAE.load(folder).")
        self.config = config
        self._names = names
        self.batch_key = config["batch_key"]
        genes = pd.Index(names["genes"])
        self.modalities = (Modality("X", genes, "counts", config["layer"]),)
        self.covariates = (Covariate(self.batch_key, pd.Index(names["batches"])),) if self.batch_key else ()
        self._vocabulary = None
        response = None
        if config["perturbation_key"] is not None:
            trained = frozenset(map(tuple, names["perturbations"]))
            naming = Naming(frozenset(names["controls"]), frozenset(names["known"]), config["sep"])
            targets = pd.Index(names["targets"], object)
            self._vocabulary = Vocabulary(config["perturbation_key"], trained=trained, names=targets, naming=naming)
            self.covariates += (self._vocabulary,)
            response = Response(len(genes), len(set().union(*trained)), len(targets), config["n_dimensions"])
        self.decodes_lazily = response is None
        n_batches = max(1, len(names["batches"]))
        self.module = Network(len(genes), n_batches, config["n_latent"], config["n_hidden"], response).eval()

    @classmethod
    @shared_params
    @one_call()
    def train(
        cls,
        adata: anndata.AnnData,
        *,
        perturbation_key: str | None = None,
        control: Control = None,
        sep: str | None = None,
        embeddings: pd.DataFrame | str | None = None,
        batch_key: str | None = None,
        split_key: str | None = None,
        layer: str | None = None,
        n_latent: int = 10,
        n_hidden: int = 128,
        epochs: int = 25,
        device: str | torch.device = "cpu",
        rng: int | np.random.Generator | None = 0,
    ) -> CVAE:
        """Train a model. The data and the global random states are not modified.

        Parameters
        ----------
        adata
            Raw counts. Time grows with the genes, so select a few thousand first, keeping the perturbed ones.
        perturbation_key, control, sep
            The `obs` column of perturbations, read as in :func:`vae_eval.tl.perturb_response`.
        embeddings
            Genes × dimensions, as a table indexed by name or a key of `varm`, from which the effect of an unseen
            target is predicted. By default, each measured gene's co-expression among the training cells.
        batch_key
            An `obs` column of batches, given to the encoder and the decoder.
        split_key
            The `obs` column whose `train` cells are trained on; by default `"split"`. Its `test` cells give the
            validation curves only. With no such column, a tenth of the cells is held out.
        layer
            The layer with the counts, in place of `X`.
        n_latent, n_hidden
            The width of the latent, and of the hidden layers.
        epochs
            The length of training. An epoch takes at most 4,096 cells, resampled each time. With 100 to 999
            training cells it is cut short if a trial run, within those cells, overfits.
        device
            Where to train, such as `"cuda"`. The model stays there. Each device has its own random numbers.
        {rng}

        Returns
        -------
        The trained model, which records its training cells and curves.

        Examples
        --------
        >>> model = ve.models.CVAE.train(adata, batch_key="batch", epochs=5)
        """
        if not isinstance(adata, anndata.AnnData):
            raise TypeError(f"The CVAE trains on one AnnData, not on a {type(adata).__name__}. Pass the RNA counts.")
        sizes = {"n_latent": n_latent, "n_hidden": n_hidden, "epochs": epochs}
        for name, size in sizes.items():
            if not isinstance(size, int | np.integer) or size < 1:
                raise ValueError(f"{name} must be a whole number of 1 or more, not {size!r}.")
        if batch_key is not None and batch_key == perturbation_key:
            raise ValueError(f"obs[{batch_key!r}] cannot be both the batch and the perturbation. Leave batch_key out.")
        rng = np.random.default_rng(rng)
        config: dict[str, Any] = {"perturbation_key": None, "sep": sep, "batch_key": batch_key, "layer": layer}
        config |= {"control": _plain(control), "embeddings": embeddings if isinstance(embeddings, str | None) else True}
        config |= {name: int(size) for name, size in sizes.items()}
        positions(adata.var_names, adata.var_names, "genes", "adata.var_names")
        names: dict[str, Any] = {"genes": list(adata.var_names), "batches": []}
        if batch_key is not None:
            names["batches"] = list(encode(obs_column(adata, batch_key), f"obs[{batch_key!r}]").names)
        device = sharing.usable_device(device)

        with sharing.alone(device), torch.enable_grad():
            sharing.seed(int(rng.integers(2**63)), device)
            model = cls(config, names)
            inputs = Inputs(model, adata)
            inputs.check(None)
            train, validation = _training_rows(adata, split_key, inputs.present("X"), rng)
            if perturbation_key is not None:
                model, labelled = model._with_perturbations(adata, perturbation_key, control, embeddings, train, rng)
                inputs = Inputs(model, adata)
                train, validation = train[labelled[train]], validation[labelled[validation]]
            model.module.to(device)
            epochs = choose_epochs(model.module, model._arguments, inputs, train, epochs, rng)
            history = optimise(model.module, model._arguments, inputs, train, validation, epochs, rng)
        model.training = Training(adata.obs_names[train], history=tidy_history(history))
        return model

    @shared_params
    @one_call()
    def predict(
        self,
        adata: anndata.AnnData,
        perturbations: str | Sequence[str] | None = None,
        *,
        n_cells: int | None = 500,
        sample: bool = True,
        rng: int | np.random.Generator | None = 0,
    ) -> anndata.AnnData:
        """Predict counterfactual cells: encode the control cells of `adata`, and decode them under each perturbation.

        Parameters
        ----------
        adata
            Raw counts with control cells, and the columns that the model was trained with. Subset it to predict one
            cell type.
        perturbations
            The labels to predict, which may include the control's. By default, those in `adata` that the model can
            decode, the control among them.
        n_cells
            How many control cells to decode, drawn at random; `None` takes all. Every label gets the same ones.
        sample
            Whether to draw counts from the decoder, or to return its expected counts.
        {rng}

        Returns
        -------
        Sparse counts of the model's genes. `obs` is that of the control cells, with the predicted label as their
        perturbation and their name in `control_cell`.

        Examples
        --------
        >>> model = ve.models.CVAE.train(screen, perturbation_key="perturbation", epochs=1)
        >>> model.predict(screen, ["control", "G1+G2"], n_cells=50).n_obs
        100
        """
        if self._vocabulary is None:
            raise ValueError("This CVAE was trained without perturbations. Train it with perturbation_key.")
        return counterfactual_cells(
            self, self._vocabulary, adata, perturbations, n_cells, sample, np.random.default_rng(rng)
        )

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model to a folder, as safetensors and JSON.

        Parameters
        ----------
        folder
            Where to write. It is made if it is missing.

        Examples
        --------
        >>> model.save("cvae")
        """
        assert self.training.cells is not None and self.training.history is not None
        Path(folder).mkdir(parents=True, exist_ok=True)
        record = {"cells": list(self.training.cells), "history": self.training.history.to_dict("list")}
        description = {"format": _FORMAT, "config": self.config, "names": self._names, **record}
        with replacing(Path(folder)) as draft:
            draft.mkdir()
            safetensors.torch.save_file(self.module.state_dict(), draft / WEIGHTS_FILE)
            (draft / DESCRIPTION_FILE).write_text(json.dumps(description))

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> CVAE:
        """Read a model that :meth:`save` wrote. Nothing is unpickled.

        Parameters
        ----------
        folder
            The folder that it was saved in.

        Returns
        -------
        The model, on the CPU.

        Examples
        --------
        >>> model.save("cvae")
        >>> model = ve.models.CVAE.load("cvae")
        """
        try:
            description = json.loads((Path(folder) / DESCRIPTION_FILE).read_text())
            if description["format"] > _FORMAT:
                raise ValueError("it was saved by a newer vae-eval")
            with torch.random.fork_rng([]):
                model = cls(description["config"], description["names"])
            model.module.load_state_dict(safetensors.torch.load_file(Path(folder) / WEIGHTS_FILE))
            model.training = Training(pd.Index(description["cells"]), history=tidy_history(description["history"]))
        except (OSError, KeyError, TypeError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
            raise ValueError(
                f"{str(folder)!r} holds no CVAE that can be read ({error}). Pass a folder that CVAE.save wrote."
            ) from error
        return model

    @property
    def recipe(self) -> Recipe:  # type: ignore[override]
        """The call that made the model."""
        parameters = inspect.signature(self.train).parameters
        defaults = {name: each.default for name, each in parameters.items() if name not in ("adata", "rng")}
        values = defaults | {name: value for name, value in self.config.items() if name in defaults}
        if values["perturbation_key"] and self.config.get("embeddings", True) is True:
            values["embeddings"] = ...  # a table, or not on record
        settings = {name: Setting("train", value, value != defaults[name]) for name, value in values.items()}
        return Recipe("ve.models.CVAE", "", settings, "model.modalities[0].features", defaults["epochs"])

    def encode(self, batch: Batch) -> dict[str, Distribution]:
        """Return the posterior of z."""
        codes, targets = self._conditions(batch)
        return {"z": self.module.posterior(batch.values["X"], codes, self.module.effects(targets))}

    def decode(self, latents: Mapping[str, Tensor], batch: Batch) -> dict[str, Likelihood]:
        """Return the likelihood of the counts."""
        network = self.module
        codes, targets = self._conditions(batch)
        shared: dict[str, Any] = {"library": batch.library["X"], "theta": network.log_theta.exp()}
        if self.decodes_lazily:
            return {"X": Counts(network.hidden(latents["z"], codes, None), network.head, **shared)}
        return {"X": Counts(network.logits(latents["z"], codes, network.effects(targets)), **shared)}

    def prior(self, posterior: Mapping[str, Distribution], batch: Batch) -> dict[str, Distribution]:
        """Return the fitted prior, for every cell."""
        return {"z": self.module.prior().expand((len(batch),))}

    def _conditions(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        one_batch = torch.zeros(len(batch), dtype=torch.int64, device=batch.library["X"].device)
        targets = batch.covariates.get(self.config["perturbation_key"])
        return batch.covariates.get(self.batch_key or "", one_batch), targets

    def _arguments(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor | None]:
        return batch.values["X"], *self._conditions(batch)

    def _with_perturbations(
        self,
        adata: anndata.AnnData,
        key: str,
        control: Control,
        embeddings: pd.DataFrame | str | None,
        train: np.ndarray,
        rng: np.random.Generator,
    ) -> tuple[CVAE, np.ndarray]:
        """Return a new model with a response layer fitted to the `train` rows, and a mask of the labelled cells."""
        where = f"obs[{key!r}]"
        matrix = Matrix.of(adata, self.config["layer"])
        perturbations = read_perturbations(obs_column(adata, key), adata.var_names, where, control, self.config["sep"])
        trained = sorted(
            {perturbations.targets[code] for code in np.unique(perturbations.labels.codes[train]) if code >= 0}
        )
        if len(trained) < 2 or trained[0]:
            raise ValueError(
                f"The training cells must hold both controls and perturbed cells in {where}. Check the split."
            )
        if embeddings is None:
            table = coexpression(matrix.read(np.sort(rng.permutation(train)[:_COEXPRESSION_CELLS])), adata.var_names)
        else:
            table = given_embeddings(adata, embeddings)
        seen = pd.Index(sorted(set().union(*trained)), object)
        if not seen.isin(table.index).any():
            if embeddings is not None:
                raise ValueError(
                    f"embeddings has no row for any training target ({listing(seen)}). Index it by gene name."
                )
            table = table.iloc[:0]  # nothing links an embedding to an effect
        targets = seen.append(table.index.difference(seen).astype(object))
        names = {"perturbations": trained, "targets": list(targets)}
        names |= {"controls": sorted(perturbations.naming.controls), "known": sorted(perturbations.naming.known)}
        model = type(self)(
            {**self.config, "perturbation_key": key, "n_dimensions": table.shape[1]}, {**self._names, **names}
        )

        response = model.module.response
        vocabulary = model._vocabulary
        assert response is not None and vocabulary is not None
        centred = (table - table[table.index.isin(seen)].mean()).reindex(targets).fillna(0)
        response.embeddings[1:, 0] = 1
        response.embeddings[1:-1, 1:] = torch.tensor(centred.to_numpy(np.float32))
        index_of = {perturbation: i for i, perturbation in enumerate(trained)}
        group_of_label = np.array([index_of.get(perturbation, -1) for perturbation in perturbations.targets] + [-1])
        codes = group_of_label[perturbations.labels.codes[train]]
        sums = GroupSums.zeros(len(trained), adata.n_vars)
        for span, block in matrix.blocks(train):
            sums.add(block, codes[span])
        fit_response(response, sums, vocabulary.rows(trained))
        return model, perturbations.labels.codes >= 0


def _plain(control: Control) -> object:
    """Make the control labels fit for JSON."""
    return np.array(list(control) if isinstance(control, set | frozenset) else control).tolist()


def _training_rows(
    adata: anndata.AnnData, split_key: str | None, present: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows to train on and those to validate on, among the cells that have counts."""
    roles = read_split(adata, split_key, strict=True)
    if roles is None:
        roles = np.where(rng.permutation(adata.n_obs) < _VALIDATION_SHARE * adata.n_obs, "test", "train")
    train, validation = (np.flatnonzero(present & (roles == role)) for role in ("train", "test"))
    if len(train) < _FEWEST_CELLS:
        raise ValueError(f"There are {len(train)} training cells with counts, and the CVAE needs {_FEWEST_CELLS}.")
    return train, validation
