"""Find the settings behind a red flag. Each cause is read from the model, so none asks for what was done already."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from vae_eval.data.names import listing
from vae_eval.protocol.advice.run import Run
from vae_eval.protocol.judge import USUAL_DIMENSIONS, Check, dimensions

TINY_LATENT = 3
HEAVY_KL = 1.5

_LIGHT_KL = 0.5
_SHORT = 2 / 3  # of a sound run
_HOLDS_TYPES = 0.9
_FOLLOWS_TYPES = 0.25
_ROOM_TO_TRAIN = 0.7  # of the gain on training cells, kept on held-out ones
_FEW_CELLS = 1000
_MANY_EPOCHS = 200
_DROPOUT = 0.3


class Fix(NamedTuple):
    """What is wrong, what a new model should have in `words`, and the same as `changes` of settings.

    The change `test_size` asks for a new split, and `epochs` stands for the family's own name of that setting.
    """

    finding: str
    words: str
    changes: Mapping[str, Any]


class Case(NamedTuple):
    """A run with its checks by name, and the flag in question. That is empty for a use that is merely limited."""

    run: Run
    checks: Mapping[str, Check]
    flag: str = ""

    def status(self, check: str) -> str:
        """Return the status of a check."""
        return self.checks[check].status if check in self.checks else "skipped"


Cause = Callable[[Case], Fix | None]


def unfinished_warm_up(case: Case) -> Fix | None:
    """Name a KL weight that was still rising."""
    if case.status("kl_warmup") != "fail":
        return None
    run = case.run
    finding = f"The KL warm-up did not finish: after {_epochs(run)} the weight was only {run.kl_weight:.2g}."
    longer = {"epochs": run.sound_epochs()} if run.epochs < run.sound_epochs() else {}
    return Fix(finding, "a warm-up that ends in the first quarter of training", {"max_kl_weight": 1, **longer})


def heavy_kl(case: Case) -> Fix | None:
    """Name a KL term that outweighs the data."""
    if not (weight := case.run.kl_weight) > HEAVY_KL:
        return None
    return Fix(f"A KL weight of {weight:.3g} empties the latent.", "a KL weight of 1", {"max_kl_weight": 1})


def _collapsed_at_usual_weight(case: Case) -> Fix | None:
    if not (weight := case.run.kl_weight) > _LIGHT_KL:
        return None
    finding = f"A KL weight of {weight:.3g} is too much for the signal in these data."
    return Fix(finding, "a KL weight of 0.5, or free bits", {"max_kl_weight": _LIGHT_KL})


def _light_kl(case: Case) -> Fix | None:
    weight = case.run.kl_weight
    # Other people's losses come in any units, so only this flag shows that their weight is low.
    low = case.run.recipe is not None or case.flag == "prior_mismatch"
    if not (low and weight < _LIGHT_KL) or case.status("kl_warmup") == "fail" or case.run.epochs < 2:
        return None
    finding = f"A KL weight of {weight:.2g} is too low to hold the latent to its prior."
    return Fix(finding, "a higher KL weight", {"max_kl_weight": 1})


def short(case: Case) -> Fix | None:
    """Name a run that ended early."""
    run = case.run
    if _overfits(case) or few_cells(case) or (not case.flag and cost_of_covariates(case)):
        return None
    if case.status("loss_settled") == "fail":
        return _longer(f"Training was too short: {_epochs(run)}.", max(2 * run.epochs, run.sound_epochs()))
    if 0 < run.epochs < _SHORT * run.sound_epochs() and not run.pretrained:
        return _longer(f"Training was short: {_epochs(run)}.", run.sound_epochs())
    return None


def _room_to_train(case: Case) -> Fix | None:
    run, kept = case.run, case.checks.get("generalisation")
    if (kept is not None and kept.estimate.value < _ROOM_TO_TRAIN) or not run.epochs:
        return None
    if run.epochs >= (2 * run.sound_epochs() or _MANY_EPOCHS):
        return None
    return _longer(f"After {_epochs(run)} it shows no sign of overfitting, and may learn more.", 2 * run.epochs)


def _longer(finding: str, epochs: int) -> Fix:
    return Fix(finding, f"{epochs:,} epochs or more", {"epochs": epochs})


def _overfits(case: Case) -> bool:
    return any(check.flag == "overfitting" for check in case.checks.values())


def _small_latent(case: Case) -> Fix | None:
    most = USUAL_DIMENSIONS - 1 if case.flag == "uninformative_latent" else TINY_LATENT
    if not 0 < case.run.n_latent <= most:
        return None
    finding = f"The latent has only {dimensions(case.run.n_latent)}."
    return Fix(finding, f"more latent dimensions ({USUAL_DIMENSIONS} or more)", {"n_latent": USUAL_DIMENSIONS})


def _poisson(case: Case) -> Fix | None:
    if not case.run.poisson:
        return None
    finding = "A Poisson decoder allows too little noise for these counts."
    return Fix(finding, "a negative binomial decoder", {"gene_likelihood": "nb"})


def _zero_inflation(case: Case) -> Fix | None:
    recipe, check = case.run.recipe, case.checks.get("fold_changes")
    if recipe is None or recipe.value("gene_likelihood") != "zinb" or check is None or check.baseline != "worse":
        return None
    finding = "A zero-inflated decoder can put differences into its dropouts, which fold changes leave out."
    return Fix(finding, "a negative binomial decoder", {"gene_likelihood": "nb"})


def _dispersion_by_gene(case: Case) -> Fix | None:
    recipe = case.run.recipe
    if recipe is None or recipe.value("dispersion") != "gene" or not recipe.value("batch_key"):
        return None
    return Fix("All batches share one dispersion per gene.", "a dispersion per batch", {"dispersion": "gene-batch"})


def _missing_batch(case: Case) -> Fix | None:
    run = case.run
    apart = any(
        check.rule.use == "integration" and (check.flag == "batch_effect" or check.fitness == "limited")
        for check in case.checks.values()
    )
    if not apart or run.has_batch or _types_as_covariates(case):
        return None
    changes: dict[str, Any] = {"batch_key": run.batch_key}
    if run.recipe is not None and (other := run.recipe.value("batch_key")):
        changes["categorical_covariate_keys"] = [*(run.recipe.value("categorical_covariate_keys") or ()), other]
    return Fix(f"The model was not given the batch, {run.batch_key!r}.", "that batch as a covariate", changes)


def _types_as_covariates(case: Case) -> Fix | None:
    run = case.run
    keys = [key for key, share in run.predicts_labels.items() if share >= _HOLDS_TYPES]
    if any(check.flag == "overcorrection" and check.status == "fail" for check in case.checks.values()):
        keys = keys or list(run.suspects)
    finding = f"The model corrects for {listing(keys)}, and so removes the differences between cell types."
    return _without(run, keys, finding)


def _covariates_follow_types(case: Case) -> Fix | None:
    run = case.run
    keys = [key for key, share in run.predicts_labels.items() if share >= _FOLLOWS_TYPES]
    keys = [key for key in keys if not (run.batch_is_stated and key == run.batch_key)]
    finding = f"The model corrects for {listing(keys)}, which partly follows the cell types, and may not be technical."
    return _without(run, keys, finding)


def cost_of_covariates(case: Case) -> str:
    """Name covariates that may be why the embedding is limited. Only the user knows whether they are technical."""
    limited = any(check.rule.use == "embedding" and check.fitness == "limited" for check in case.checks.values())
    if not (limited and (fix := _covariates_follow_types(case))) or _types_as_covariates(case):
        return ""
    return f"{fix.finding} If it is biological, leave it out: longer training would remove more of the types."


def _without(run: Run, keys: Sequence[str], finding: str) -> Fix | None:
    if not keys:
        return None
    changes: dict[str, Any] = {}
    if run.recipe is not None:
        others = run.recipe.value("categorical_covariate_keys") or []
        if run.recipe.value("batch_key") in keys:
            changes["batch_key"] = None if run.batch_key in [*keys, *others] else run.batch_key
        if set(keys) & set(others):
            changes["categorical_covariate_keys"] = [key for key in others if key not in keys] or None
        if not changes:
            return None
    return Fix(finding, "no such covariate", changes)


def _scarce_types(case: Case) -> Fix | None:
    if not (types := case.run.scarce_types):
        return None
    finding = f"Training had few or no cells of {listing(types, 2)}."
    return Fix(finding, "a split that is stratified by cell type", {"test_size": 0.2})


def few_cells(case: Case) -> Fix | None:
    """Name a run that left out most of the cells at hand, and needed them."""
    run = case.run
    if not (0 < run.n_train < run.n_cells / 2 and (_overfits(case) or run.n_train < _FEW_CELLS)):
        return None
    changes = {"test_size": 0.2, "epochs": run.sound_epochs(round(0.8 * run.n_cells))}
    return Fix(f"It was trained on only {run.n_train:,} of {run.n_cells:,} cells.", "more of the cells", changes)


def _too_long(case: Case) -> Fix:
    run = case.run
    if not run.epochs:
        return Fix("Training went on too long.", "fewer epochs, or more dropout", {})
    epochs = run.training.params.get("best_epochs") or min(math.ceil(run.epochs / 2), run.sound_epochs() or run.epochs)
    changes: dict[str, Any] = {"epochs": epochs}
    if run.recipe is not None and (run.recipe.value("dropout_rate") or 0) < _DROPOUT:
        changes["dropout_rate"] = _DROPOUT
    return Fix(f"Training for {_epochs(run)} was too long for so few cells.", f"about {epochs:,} epochs", changes)


def _leaked(case: Case) -> Fix | None:
    if case.run.split_key is None:
        return None
    finding = f"Training did not keep to the split in {case.run.split_key!r}."
    return Fix(finding, "the 'train' cells only", {})


def _epochs(run: Run) -> str:
    return f"{run.epochs:,} epoch{'s' * (run.epochs != 1)}"


# These spoil a model in many ways, and are mended whichever flag they raised.
_GENERAL = (
    heavy_kl, _types_as_covariates, _small_latent, few_cells, _missing_batch, _light_kl, unfinished_warm_up, short
)  # fmt: skip
# By flag: its usual causes, and the last resorts, of which the first that applies is advised if nothing else does.
_CAUSES: dict[str, tuple[Sequence[Cause], Sequence[Cause]]] = {
    "leakage": ((_leaked,), ()),
    "posterior_collapse": ((), (_collapsed_at_usual_weight,)),
    "undertrained": ((), (_room_to_train,)),
    "dispersion_mismatch": ((_poisson,), (_dispersion_by_gene,)),
    "overfitting": ((few_cells, _scarce_types), (_too_long,)),
    "prior_mismatch": ((_scarce_types,), ()),
    "mode_collapse": ((_scarce_types,), ()),
    "overcorrection": ((), (_covariates_follow_types,)),
    "batch_effect": ((), ()),
    "uninformative_latent": ((_scarce_types,), (_covariates_follow_types, _room_to_train)),
    "": ((_zero_inflation,), ()),
}


def fixes(case: Case) -> list[Fix]:
    """List what to change, the likeliest cause first."""
    if case.flag not in _CAUSES:
        return []
    usual, last_resorts = _CAUSES[case.flag]
    causes = [*usual, *_GENERAL]
    if case.flag == "overfitting" and not any(cause(case) for cause in (*usual, _types_as_covariates)):
        causes.insert(0, _too_long)
    found = [fix for cause in causes if (fix := cause(case))]
    return found or [fix for cause in last_resorts if (fix := cause(case))][:1]
