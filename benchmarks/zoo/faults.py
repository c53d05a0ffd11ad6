"""Faults that are built rather than trained: a twisted latent, leaked labels, and wrong perturbation responses."""

import numpy as np
import scvi
import torch

import vae_eval as ve
from benchmarks.zoo import training
from benchmarks.zoo.recipes import DATASETS, RECIPES
from benchmarks.zoo.truth import Case, Condition
from vae_eval.models.resolve import adapter_for

SCREENS = 3


def twisted(adata, model, rate):
    """Turn each pair of latent dimensions by an angle that grows with the distance from the origin.

    That keeps volumes and the prior, so the model reconstructs and generates exactly as before, yet no linear probe
    can read its latent.
    """
    adapter = adapter_for(model, adata)

    def embed(posterior):
        pairs = torch.view_as_complex(posterior["z"].mean.unflatten(1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.exp(1j * rate * pairs.abs())).flatten(1)

    adapter.embed = embed
    return adapter


def leaked_labels():
    """Yield SCANVI built from a sound scVI model. It splits the cells afresh, so it trains on the test labels."""
    dataset = DATASETS[-1]
    adata, reference, _ = training.load(dataset, RECIPES[0])
    adata.obs["split"] = np.where(np.isin(np.arange(adata.n_obs), reference.train_indices), "train", "test")
    scvi.settings.seed = 0
    model = scvi.model.SCANVI.from_scvi_model(reference, "Unknown", dataset.label)
    model.train(max_epochs=10, enable_progress_bar=False)
    yield Case("scanvi", Condition("leakage", True), adata, model, {"split_key": "split"})


def screens():
    """Yield the reference CVAE on simulated screens, sound and with its response layer spoiled."""
    options = {"perturbation_key": "perturbation"}
    spoilers = {
        "ignores_perturbation": ("no_better_than_baseline", torch.zeros_like),
        "one_response": (
            "mode_collapse",
            lambda effects: effects.any(1, keepdim=True) * torch.linspace(-0.3, 0.3, effects.shape[1]),
        ),
        "misses_top_genes": ("misses_de_genes", lambda effects: effects.scatter(1, effects.abs().topk(20).indices, 0)),
    }
    for seed in range(SCREENS):
        adata = ve.datasets.simulate_screen(n_cells=50, rng=seed)
        ve.pp.hold_out_perturbations(adata, scheme="doubles", **options)
        model = ve.models.CVAE.train(adata, embeddings="embedding", **options)
        yield Case(f"sound_{seed}", Condition("none", False), adata, model, options)
        for name, (fault, spoil) in spoilers.items():
            with model.module.response.register_forward_hook(lambda _, __, effects, spoil=spoil: spoil(effects)):
                yield Case(f"{name}_{seed}", Condition(fault, True), adata, model, options, "perturb_response")
        with model.module.response.register_forward_hook(lambda _, __, effects: effects / 2):
            yield Case(
                f"half_response_{seed}",
                Condition("no_better_than_baseline", False),
                adata,
                model,
                options,
                "perturb_response",
            )
        ve.pp.hold_out_perturbations(adata, scheme="doubles", rng=1, **options)
        yield Case(f"chosen_afterwards_{seed}", Condition("leakage", True), adata, model, options, "perturb_response")


GROUPS = {"leaked_labels": leaked_labels, "screens": screens}
