"""Compare decoders, between models of the same values and on cells that they held out."""

import math
from collections.abc import Hashable

import numpy as np

from vae_eval.evaluate.comparison.runs import SCORES, Live, Run, undefined_for
from vae_eval.evaluate.comparison.splits import Splits, align_splits
from vae_eval.evaluate.setup.holdout.claimed import REMEDY
from vae_eval.evaluate.setup.paired import Paired
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.metrics.integration.cells import Undefined
from vae_eval.results import Result

_TOOLS = ("intrinsic", "molecules")
_CAPPED = 0.01  # of all models' cells, in `robust_iwae`


def compare_likelihoods(live: Live, result: Result) -> None:
    """Score the largest set of models that describe the same values. All other candidates get the reason why not."""
    compared = _comparable(live)
    if len({run.name for run in compared}) > 1:
        _compare_denoising(compared)
    if not compared:
        return
    try:
        splits = align_splits(list(compared.values()), [_held_out(setup) for setup in compared.values()])
    except Undefined as reason:
        return undefined_for(compared, "intrinsic", f"{reason} {REMEDY}")
    result.params["n_held_out"] = len(splits.rows)
    result.notes["held_out"] = f"Likelihoods are in nats per cell, on {splits.description}."
    if len({frozenset(setup.inputs.covariates) for setup in compared.values()}) > 1:
        result.notes["covariates"] = "The models are given different covariates, and one that is told more fits better."
    per_cell = [_per_cell(setup, splits.rows[s]) for setup, s in zip(compared.values(), splits.scored, strict=True)]
    # One cell that a model fits very badly can widen an interval until it hides a gap in all the other cells.
    pooled = np.concatenate([totals["iwae"] for totals in per_cell])
    floor = np.quantile(pooled[np.isfinite(pooled)], _CAPPED) if np.isfinite(pooled).any() else -math.inf
    for (run, setup), scored, totals in zip(compared.items(), splits.scored, per_cell, strict=True):
        capped = np.where(np.isfinite(totals["iwae"]), np.maximum(totals["iwae"], floor), np.nan)
        _score(run, setup, splits, scored, totals | {"robust_iwae": capped})


def _comparable(live: Live) -> Live:
    from vae_eval.evaluate.intrinsic.likelihood import FEWEST_CELLS  # imports torch

    alike: dict[Hashable, Live] = {}
    for run, setup in live.items():
        if setup.model is None:
            undefined_for([run], "intrinsic", "An embedding has no likelihood.")
        elif "likelihood" in setup.model.limits:
            undefined_for([run], "intrinsic", setup.model.limits["likelihood"])
        elif _held_out(setup).sum() < FEWEST_CELLS:
            undefined_for([run], "intrinsic", f"Too few cells are known to be held out from training. {REMEDY}")
        else:
            if setup.holdout.evidence == "unknown":
                run.unranked |= {score for tool in _TOOLS for score in SCORES[tool]}
                run.result.notes["held_out"] = f"The likelihoods of {run.name!r} are not ranked. {setup.holdout.note}"
            alike.setdefault(_subject(setup), {})[run] = setup

    def n_candidates(group: Live) -> int:
        return len({run.name for run in group})

    compared = max(alike.values(), key=n_candidates, default={})
    compared = {} if n_candidates(compared) == 1 and len(alike) > 1 else compared
    unlike = "Likelihoods compare only between models of the same genes, values and kind of data, and these differ."
    undefined_for([run for group in alike.values() for run in group if run not in compared], "intrinsic", unlike)
    return compared


def _compare_denoising(compared: Live) -> None:
    """Set each decoder against the smoother on its own held-out cells, which takes out how hard those cells are."""
    from vae_eval.evaluate.molecules.evaluation import molecules  # imports torch

    for run, setup in compared.items():
        scores = molecules(setup)
        for name in SCORES["molecules"]:
            run.result.record(name, scores.estimates[name], or_else=scores.notes.get(name, ""))


def _held_out(setup: Setup) -> np.ndarray:
    return setup.holdout.test & setup.inputs.measured


def _subject(setup: Setup) -> Hashable:
    """Tell what a model's likelihood is of: for each modality its kind, its features in any order, and its values."""
    inputs = setup.inputs
    return frozenset(
        (inputs.kinds[name], frozenset(matrix.features), inputs.stats[name].totals.astype(np.float32).tobytes())
        for name, matrix in inputs.matrices.items()
    )


def _per_cell(setup: Setup, rows: np.ndarray) -> dict[str, np.ndarray]:
    from vae_eval.evaluate.intrinsic.likelihood import held_out_likelihood  # imports torch

    return held_out_likelihood(setup, rows, setup.preset.importance_samples)[1]


def _score(run: Run, setup: Setup, splits: Splits, scored: np.ndarray, totals: dict[str, np.ndarray]) -> None:
    no_prior = setup.inputs.model.limits.get("prior")
    for name in SCORES["intrinsic"]:
        if no_prior and name != "nll_test":
            run.result.undefined([name], no_prior)
        elif not np.isfinite(totals[name]).all():
            run.result.undefined([name], "The model gives some held-out cells no finite likelihood.")
        else:
            score = splits.mean(totals[name], scored)
            run.result.record(name, score.estimate(highest=math.inf))
            run.paired[name] = Paired(score)
