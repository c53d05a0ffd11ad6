"""Encode most of each held-out cell's molecules, predict the others, and do the same with PCA."""

import numpy as np
import pandas as pd
from scipy import sparse

from vae_eval.data.labels import Labels
from vae_eval.data.names import listing
from vae_eval.data.storage.readers import take_block
from vae_eval.evaluate.molecules import cells
from vae_eval.evaluate.molecules.covariates import covariates
from vae_eval.evaluate.molecules.smoothers import Smoothers, principal_components
from vae_eval.evaluate.setup.baseline import USUAL_COMPONENTS
from vae_eval.evaluate.setup.holdout.claimed import REMEDY
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.metrics.integration.cells import Undefined, members_of
from vae_eval.metrics.molecules.smoothing import Withheld, advantage
from vae_eval.metrics.molecules.thinning import thin
from vae_eval.metrics.stats import intervals
from vae_eval.models import passes
from vae_eval.results import Result
from vae_eval.results.scores import MOLECULES

_CONTESTS = {
    "decoder_advantage": ("decoder", "smoother"),
    "latent_advantage": ("latent", "same_size"),
    "pca30_latent_advantage": ("latent", "usual_size"),
}
_FEWEST_CELLS = 30
_FEWEST_OF_A_GROUP = 10
_NO_STRUCTURE = "No PCA smoother predicts the withheld molecules better than the batch's mean profile does."
_SMALL_BATCHES = (
    "The batches, split by any other covariates of the model, are too small to find neighbours within them. "
    "Pass more cells of each, or a coarser batch_key if the model was not given this one."
)


def molecules(setup: Setup) -> Result:
    """Score the decoder and the latent on withheld molecules. Where that cannot be done, the scores say why."""
    result = Result("molecules", {"batch_key": setup.batch_key, "label_key": setup.label_key})
    try:
        _score(setup, result)
    except Undefined as reason:
        result.undefined(MOLECULES, str(reason))
    result.show(MOLECULES)
    return result


def _score(setup: Setup, result: Result) -> None:
    inputs, name = setup.inputs, cells.count_modality(setup)
    if name is None:
        raise Undefined("The model does not read counts, so there are no molecules to withhold.")
    if inputs.model.reads_data:
        raise Undefined("This model's encoder reads the AnnData itself, so no molecules can be withheld from it.")
    result.params |= {"split_key": setup.holdout.split_key, "held_out": setup.holdout.evidence}
    scored, reference, counts, reference_counts = _molecule_counts(setup, name, result)
    kept, withheld = thin(counts, setup.rng(Stream.THINNING))
    split = (np.diff(kept.indptr) > 0) & (np.diff(withheld.indptr) > 0)
    scored, kept, withheld = scored[split], kept[split], withheld[split]
    _require_cells(len(scored))
    result.params |= {"modality": name, "n_scored": len(scored), "n_reference": len(reference)}
    result.params["n_other_cells"] = int((inputs.present(name) & ~setup.ood).sum()) - len(scored)

    latent, shares = passes.denoise(
        inputs, name, scored, kept, withheld, setup.preset.denoising_draws, setup.rng(Stream.DENOISING)
    )
    if not np.isfinite(latent).all():
        raise Undefined("The model gives NaN or infinite values for cells with a fifth fewer molecules.")
    pcas = principal_components(setup, name, scored, reference, kept, max(latent.shape[1], USUAL_COMPONENTS))
    if not pcas:
        raise Undefined("The cells do not differ in their expression, so there is nothing to predict.")
    told = covariates(setup, np.append(scored, reference), pcas["PCA"])
    result.params["suspect_covariates"] = told.suspects
    target = Withheld(withheld, told.groups[: len(scored)], reference_counts, told.groups[len(scored) :])
    latents = latent, _latent_means(setup, reference)
    if told.axes.size:
        latents = told.added_to(latents)
        pcas |= {f"{variant} with the covariates": told.added_to(space) for variant, space in pcas.items()}
    smoothers = Smoothers(target, pcas, latents)

    gains = pd.DataFrame({"decoder": target.gain(shares), **smoothers.gains()})
    result.params["best_smoother"] = smoothers.best
    no_decoder = inputs.model.limits.get("likelihood", "The decoder's mean is not finite.")
    result.record("decoder_gain", intervals.of_mean(gains["decoder"].to_numpy()), or_else=no_decoder)
    result.record("pca_gain", intervals.of_mean(gains["smoother"].to_numpy()))
    result.params["n_dimensions"] = latent.shape[1]
    if setup.holdout.evidence == "unknown":
        result.notes["held_out"] = setup.holdout.note
    if unfair := cells.why_unfair(setup, name, len(scored)):
        result.undefined(_CONTESTS, unfair)
        return
    for score, sides in _CONTESTS.items():
        pairs = gains[list(sides)].dropna().to_numpy().T
        if pairs.shape[1] < _FEWEST_CELLS:
            result.undefined([score], no_decoder if "decoder" in sides else _SMALL_BATCHES)
        else:
            result.record(score, advantage(*pairs), or_else=_NO_STRUCTURE)
    for axis, labels in (("batch", setup.batches), ("label", setup.labels)):
        if labels is not None:
            result.tables[f"per_{axis}"] = _by_group(gains, labels.take(scored), axis)


def _molecule_counts(
    setup: Setup, name: str, result: Result
) -> tuple[np.ndarray, np.ndarray, sparse.csr_array, sparse.csr_array]:
    """Return the scored and the reference cells with their counts, less the batches that do not count molecules."""
    scored, reference = cells.sample_cells(setup, setup.holdout)
    _require_cells(len(scored))
    rows = np.append(scored, reference)
    setup.inputs.prefetch(rows)
    counts = sparse.csr_array(setup.inputs.read(name, rows), dtype=np.float32)
    counts.eliminate_zeros()
    usable = cells.holds_molecules(counts, cells.batch_codes(setup, rows))
    reads = "counts of reads or fractional estimates, which cannot be split into independent molecules"
    if not usable.any():
        raise Undefined(f"The values are {reads}.")
    if not usable.all() and setup.batches is not None:
        left_out = listing(setup.batches.take(rows[~usable]).names)
        result.notes["left_out"] = f"The molecules of {left_out} were not scored: these batches hold {reads}."
    first, second = np.split(np.flatnonzero(usable), [usable[: len(scored)].sum()])
    _require_cells(min(len(first), len(second)))
    if len(first) < setup.holdout.test.sum():
        setup.sizes["cells whose molecules were split"] = len(first)
    return rows[first], rows[second], counts[first].sorted_indices(), take_block(counts, second, None)


def _require_cells(n_cells: int) -> None:
    if n_cells < _FEWEST_CELLS:
        raise Undefined(f"Withholding molecules needs {_FEWEST_CELLS} held-out cells and as many others. {REMEDY}")


def _latent_means(setup: Setup, rows: np.ndarray) -> np.ndarray:
    """Take the cells from the shared embedding, unless the data are too large for that to be worth making."""
    if setup.data.n_obs > 2 * setup.preset.smoothed_cells or not setup.cell_sample.is_complete:
        return setup.cache.embedding(None, rows).values
    return setup.embedding.values[pd.Index(setup.cells).get_indexer(pd.Index(rows))]


def _by_group(gains: pd.DataFrame, labels: Labels, axis: str) -> pd.DataFrame:
    """Tabulate each group's lead as a share of the baseline's gain: in the group, or over all cells if that is more."""
    table = pd.DataFrame({"n_cells": labels.sizes}, pd.Index(labels.names, name=axis))
    for score in ("decoder_advantage", "latent_advantage"):
        pairs = gains[list(_CONTESTS[score])].to_numpy()
        overall, leads = gains[_CONTESTS[score][1]].mean(), np.full((len(table), 3), np.nan)
        for place, rows in enumerate(members_of(labels.codes, len(table))):
            tested, baseline = pairs[rows[np.isfinite(pairs[rows]).all(axis=1)]].T
            if len(tested) >= _FEWEST_OF_A_GROUP and overall > 0:
                leads[place] = intervals.of_mean((tested - baseline) / max(baseline.mean(), overall))
        table[[score, f"{score}_low", f"{score}_high"]] = leads
    return table
