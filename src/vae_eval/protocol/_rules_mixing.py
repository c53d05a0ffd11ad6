"""Thresholds of the mixing checks."""

from vae_eval.protocol.rule import Rule

RULES: tuple[Rule, ...] = (
    Rule(
        "batch_mixing",
        2,
        "decides",
        "Mixes batches within cell types",
        "Close neighbours of the same cell type that come from another batch, as a share of what perfect mixing "
        "gives. On the tuning data, sound models that were given the batch reach 0.6 to 0.8, while PCA and models "
        "without it stay below 0.25. Below a third the flag is raised, and the gate fails unless the latent mixes "
        "clearly better than PCA. A single batch below a third raises the flag too, and decides nothing.",
        threshold=1 / 3,
        flag="batch_effect",
    ),
    Rule(
        "mixing_gain",
        2,
        "setting",
        "Mixes batches clearly better than PCA",
        "That share less PCA's. On the tuning data, models without the batch gain up to 0.05 by smoothing alone, "
        "and sound models with it 0.45 or more.",
        threshold=0.15,
    ),
    Rule(
        "label_conservation",
        2,
        "decides",
        "Keeps cell types apart about as well as PCA",
        "Close neighbours of the same cell type, from 0 by chance to 1 and averaged over types, less the value for "
        "PCA. Blurring everything mixes batches perfectly, so mixing counts only together with this. Sound models "
        "lose at most 0.03 on the tuning data, and models that erase the types over 0.3.",
        threshold=-0.15,
        flag="overcorrection",
    ),
)
