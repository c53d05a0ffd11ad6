"""Compare likelihoods, between models of the same values and on cells that all of them held out."""

import math
from collections.abc import Hashable

import numpy as np

from vae_eval.evaluate.comparison.candidates import Candidate, Live, Paired, undefined_for
from vae_eval.evaluate.context import Context
from vae_eval.evaluate.holdout import REMEDY, holdout
from vae_eval.metrics.jackknife import Jackknifed
from vae_eval.results import Result

_FEWEST_CELLS = 10


def compare_likelihoods(live: Live, result: Result, split_key: str | None) -> None:
    """Score the largest set of models that describe the same values. All other candidates get the reason why not."""
    held_out, alike = {}, dict[Hashable, list[Candidate]]()
    for candidate, context in live.items():
        if context.model is None:
            undefined_for([candidate], "intrinsic", "An embedding has no likelihood.")
        elif "likelihood" in context.model.limits:
            undefined_for([candidate], "intrinsic", context.model.limits["likelihood"])
        elif (cells := _held_out(context, split_key)).sum() < _FEWEST_CELLS:
            undefined_for([candidate], "intrinsic", f"Too few cells are known to be held out from training. {REMEDY}")
        else:
            held_out[candidate] = cells
            alike.setdefault(_subject(context), []).append(candidate)
    rivals = max(alike.values(), key=len, default=[])
    rivals = [] if len(rivals) == 1 and len(alike) > 1 else rivals
    unlike = "Likelihoods compare only between models of the same genes, values and kind of data, and these differ."
    undefined_for([candidate for candidate in held_out if candidate not in rivals], "intrinsic", unlike)
    if not rivals:
        return
    first, common = live[rivals[0]], np.flatnonzero(np.all([held_out[candidate] for candidate in rivals], axis=0))
    if len(common) < _FEWEST_CELLS:
        return undefined_for(rivals, "intrinsic", f"Only {len(common)} cells were held out by all the models. {REMEDY}")
    rows = first.sample(common, first.preset.likelihood_cells, "held-out cells")
    result.params["n_held_out"] = len(rows)
    result.notes["held_out"] = (
        f"Likelihoods are in nats per cell, on {len(rows):,} cells that every scored model held out."
    )
    if len({frozenset(live[candidate].inputs.covariates) for candidate in rivals}) > 1:
        result.notes["covariates"] = "The models are given different covariates, and one that is told more fits better."
    for candidate in rivals:
        _score(candidate, live[candidate], rows)


def _held_out(context: Context, split_key: str | None) -> np.ndarray:
    inputs = context.inputs
    return holdout(context, split_key).test & np.any([inputs.present(name) for name in inputs.matrices], axis=0)


def _subject(context: Context) -> Hashable:
    """Tell what a model's likelihood is of: for each modality its kind, its features in any order, and its values."""
    inputs = context.inputs
    return frozenset(
        (inputs.kinds[name], frozenset(matrix.features), inputs.surveys[name].totals.astype(np.float32).tobytes())
        for name, matrix in inputs.matrices.items()
    )


def _score(candidate: Candidate, context: Context, rows: np.ndarray) -> None:
    from vae_eval.models.passes import cell_scores  # imports torch

    found = cell_scores(context.inputs, rows, context.preset.importance_samples, context.rng("nll_test"))
    nll = np.nansum(list(found.nll.values()), axis=0)
    no_prior = context.inputs.model.limits.get("prior")
    for name, values in {"nll_test": nll, "elbo": -nll - found.kl, "iwae": found.iwae}.items():
        if no_prior and name != "nll_test":
            candidate.found.undefined([name], no_prior)
        elif not np.isfinite(values).all():
            candidate.found.undefined([name], "The model gives some held-out cells no finite likelihood.")
        else:
            score = Jackknifed(values.mean(), (values.mean() - values) / (len(values) - 1))
            candidate.found.record(name, score.estimate(highest=math.inf))
            candidate.paired[name] = Paired(score)
