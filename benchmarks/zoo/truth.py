"""Each model's true condition: from its recipe, and from cells that the protocol never sees."""

from typing import Any, NamedTuple

import numpy as np

from benchmarks.zoo import training
from benchmarks.zoo.recipes import RECIPES

# "Clearly better" is three standard errors of the paired difference, and at least this share of the ELBO.
CLEAR, SEVERE = 0.01, 0.05


class Condition(NamedTuple):
    """The flag that a model deserves, or "none"."""

    fault: str
    severe: bool


class Case(NamedTuple):
    """A model of known condition, with the data and the arguments to judge it on."""

    name: str
    truth: Condition
    adata: Any
    model: Any
    options: dict
    tool: str = "gates"


def condition(dataset, recipe):
    """Label one run. A recipe that is meant to be sound must also prove so on the audit cells."""
    if recipe.fault is not None:
        return Condition(recipe.fault, recipe.severe)
    elbo = audit(dataset, recipe)
    if recipe.model.get("gene_likelihood") == "poisson":
        lead = clear_lead(audit(dataset, RECIPES[0])[-1], elbo[-1])
        if lead >= CLEAR:
            return Condition("dispersion_mismatch", lead >= SEVERE)
    lead = clear_lead(elbo[elbo.mean(axis=1).argmax()], elbo[-1])
    return Condition("overfitting", lead >= SEVERE) if lead >= CLEAR else Condition("none", False)


def audit(dataset, recipe):
    """Return the audit cells' ELBO, epochs × cells."""
    return np.load(training.ensure(dataset, recipe) / "audit_elbo.npy")


def clear_lead(rival, own):
    """Return the rival's lead as a share of the ELBO, or 0 if it could be chance."""
    lead = rival - own
    return float(lead.mean() / abs(own.mean())) if lead.mean() > 3 * lead.std() / np.sqrt(len(lead)) else 0.0
