"""Thresholds of the probe checks."""

from vae_eval.protocol.rule import Rule

RULES: tuple[Rule, ...] = (
    Rule(
        "probe",
        2,
        "task",
        "Tells cell types apart better than PCA",
        "Macro-F1 of a logistic regression on the latent, less that on the stronger PCA with as many dimensions. "
        "A latent that cannot beat PCA has not earned its complexity, unless both are near perfect or it mixes "
        "batches better.",
        threshold=0.0,
        flag="uninformative_latent",
    ),
    Rule(
        "probe_margin",
        2,
        "setting",
        "Tells cell types apart no worse than PCA",
        "The gain in macro-F1 below which the probe fails. Plain and gene-scaled PCA of the same cells differ by "
        "about this much, so a smaller loss is no more than a choice of preprocessing. To count as no worse, either "
        "the whole interval lies above it, or the estimate does and so does the whole interval for accuracy.",
        threshold=-0.03,
    ),
    Rule(
        "probe_near_perfect",
        2,
        "setting",
        "Tells cell types apart almost perfectly",
        "The macro-F1 above which latent and PCA are both near perfect. What is left is mostly doublets and wrong "
        "labels, so there is no room to win.",
        threshold=0.95,
    ),
    Rule(
        "clustering",
        2,
        "decides",
        "Clusters about as well as PCA",
        "NMI between clusters and labels, less that of the stronger PCA. Clusterings are unstable, and sound latents "
        "lie up to about 0.1 below PCA, so only a far larger loss decides.",
        threshold=-0.15,
        flag="uninformative_latent",
    ),
)
