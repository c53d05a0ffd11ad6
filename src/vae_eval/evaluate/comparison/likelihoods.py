"""Compare likelihoods, between models of the same values and on cells that all of them held out."""

import math
from collections.abc import Hashable

import numpy as np

from vae_eval.evaluate.comparison.candidates import SCORES, Candidate, Live, undefined_for
from vae_eval.evaluate.setup.holdout.claimed import REMEDY
from vae_eval.evaluate.setup.paired import Paired
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.metrics.stats.jackknife import Jackknifed
from vae_eval.results import Result


def compare_likelihoods(live: Live, result: Result) -> None:
    """Score the largest set of models that describe the same values. All other candidates get the reason why not."""
    from vae_eval.evaluate.intrinsic.likelihood import FEWEST_CELLS  # imports torch

    held_out = {}
    alike: dict[Hashable, list[Candidate]] = {}
    for candidate, setup in live.items():
        if setup.model is None:
            undefined_for([candidate], "intrinsic", "An embedding has no likelihood.")
        elif "likelihood" in setup.model.limits:
            undefined_for([candidate], "intrinsic", setup.model.limits["likelihood"])
        elif (cells := setup.holdout.test & setup.inputs.measured).sum() < FEWEST_CELLS:
            undefined_for([candidate], "intrinsic", f"Too few cells are known to be held out from training. {REMEDY}")
        else:
            if setup.holdout.evidence == "unknown":
                candidate.unranked |= set(SCORES["intrinsic"])
                candidate.result.notes["held_out"] = (
                    f"The likelihoods of {candidate.name!r} are not ranked. {setup.holdout.note}"
                )
            held_out[candidate] = cells
            alike.setdefault(_subject(setup), []).append(candidate)
    compared = max(alike.values(), key=len, default=[])
    compared = [] if len(compared) == 1 and len(alike) > 1 else compared
    unlike = "Likelihoods compare only between models of the same genes, values and kind of data, and these differ."
    undefined_for([candidate for candidate in held_out if candidate not in compared], "intrinsic", unlike)
    if not compared:
        return
    first = live[compared[0]]
    common = np.flatnonzero(np.all([held_out[candidate] for candidate in compared], axis=0))
    if len(common) < FEWEST_CELLS:
        return undefined_for(
            compared, "intrinsic", f"Only {len(common)} cells were held out by all the models. {REMEDY}"
        )
    rows = first.sample(common, first.preset.likelihood_cells, Stream.HELD_OUT_CELLS, "held-out cells")
    result.params["n_held_out"] = len(rows)
    result.notes["held_out"] = (
        f"Likelihoods are in nats per cell, on {len(rows):,} cells that every scored model held out."
    )
    if len({frozenset(live[candidate].inputs.covariates) for candidate in compared}) > 1:
        result.notes["covariates"] = "The models are given different covariates, and one that is told more fits better."
    for candidate in compared:
        _score(candidate, live[candidate], rows)


def _subject(setup: Setup) -> Hashable:
    """Tell what a model's likelihood is of: for each modality its kind, its features in any order, and its values."""
    inputs = setup.inputs
    return frozenset(
        (inputs.kinds[name], frozenset(matrix.features), inputs.stats[name].totals.astype(np.float32).tobytes())
        for name, matrix in inputs.matrices.items()
    )


def _score(candidate: Candidate, setup: Setup, rows: np.ndarray) -> None:
    from vae_eval.evaluate.intrinsic.likelihood import held_out_likelihood  # imports torch

    totals = held_out_likelihood(setup, rows, setup.preset.importance_samples)[1]
    no_prior = setup.inputs.model.limits.get("prior")
    for name in SCORES["intrinsic"]:
        values = totals[name]
        if no_prior and name != "nll_test":
            candidate.result.undefined([name], no_prior)
        elif not np.isfinite(values).all():
            candidate.result.undefined([name], "The model gives some held-out cells no finite likelihood.")
        else:
            score = Jackknifed(values.mean(), (values.mean() - values) / (len(values) - 1))
            candidate.result.record(name, score.estimate(highest=math.inf))
            candidate.paired[name] = Paired(score)
