"""The suite of the Virtual Cell Challenge 2026, with the challenge's own baseline and split halves."""

import numpy as np
import pandas as pd
from scipy import sparse

from vae_eval.data.names import obs_column
from vae_eval.data.storage.matrix import Matrix
from vae_eval.evaluate.perturbation.inputs.reading import Options, Responses
from vae_eval.evaluate.perturbation.skill import FEWEST_CONDITIONS, resampled
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.kernels import threads
from vae_eval.kernels.group_sums import PROFILE_TOTAL, is_native
from vae_eval.metrics.perturbation import challenge
from vae_eval.metrics.perturbation.wilcoxon import Rows, compare_groups
from vae_eval.metrics.stats import intervals
from vae_eval.results import Estimate, Result
from vae_eval.results.display import number

_NAMES = [f"vcc.{name}" for name in challenge.NAMES]
_SCORES = [*_NAMES, "vcc.total", *(f"{prefix}_{name}" for prefix in ("baseline", "ceiling") for name in _NAMES)]
_SEED = 0  # the challenge's, so that its baseline and its halves are drawn again exactly
_NEEDS_COUNTS = (
    "suite='vcc' compares raw counts of real and predicted cells. Pass those as the data and as predictions= "
    "(for a CVAE, from its predict method)."
)
_NO_GENES = "No perturbation has enough significant genes for this score, or any effect beyond noise."


def check_arguments(setup: Setup, options: Options) -> None:
    """Refuse what the challenge does not define."""
    assert setup.screen is not None
    if setup.screen.groupby is not None:
        raise ValueError("suite='vcc' scores one population of cells. Subset the data, and leave groupby out.")
    if setup.model is not None or options.values != "counts" or options.prediction_values not in (None, "counts"):
        raise ValueError(_NEEDS_COUNTS)


def score(setup: Setup, responses: Responses, result: Result) -> None:
    """Add the six scores of the held-out perturbations, each beside its baseline and replicate, and their total."""
    screen, predicted = responses.screen, responses.predicted
    if screen.bulks is None or predicted.bulks is None:
        raise ValueError(_NEEDS_COUNTS)
    design = screen.design
    panel = np.flatnonzero(responses.roles.held_out)
    if len(design.genes) < responses.n_genes:
        return _give_up(result, "The challenge's scores need a prediction for every gene of the data.")
    if len(panel) < 2 or (predicted.skip_reasons[panel] != "").any():
        return _give_up(result, "The challenge's scores need two or more held-out perturbations, all predicted.")
    scored = design.conditions[panel].scored(len(design.genes)) | (design.conditions[panel].n_targets > 1)[:, None]
    real, model, baseline = _tests(setup, responses, panel, scored)
    whole = real[0][0]
    names = np.argsort(np.argsort(design.genes.astype(str)))
    _ = whole.significant, whole.fold_changes  # once, before the threads share them
    pairs = [(whole, model, None), (whole, baseline, None), *((first, second, whole) for first, second in real[1:])]
    tables = threads.run(lambda pair: challenge.by_perturbation(pair[0], pair[1], names, pair[2]), pairs)

    counts = np.ones((1, len(panel)))
    if len(panel) >= FEWEST_CONDITIONS:
        counts = np.vstack([counts, resampled(setup, len(panel))])
    of_model, of_baseline, *of_splits = (challenge.aggregate(table, counts) for table in tables)
    replicate = np.mean(of_splits, axis=0)
    scaled = challenge.scaled(of_model, of_baseline, replicate)

    def estimate(values: np.ndarray) -> Estimate:
        return intervals.of_draws(values[0], values[1:]) if np.isfinite(values[1:]).any() else Estimate(values[0])

    for prefix, values in {"": of_model, "baseline_": of_baseline, "ceiling_": replicate}.items():
        for name, column in zip(_NAMES, values.T, strict=True):
            result.record(prefix + name, estimate(column), or_else=_NO_GENES)
    unscaled = ", ".join(np.array(challenge.NAMES)[np.isnan(scaled[0])])
    no_total = f"There is no total: for {unscaled}, a score is undefined or real cells do no better than the baseline."
    result.record("vcc.total", estimate(scaled.mean(axis=1)), or_else=no_total)
    result.estimates |= {name: result.estimates.pop(name) for name in _SCORES}
    total = result.estimates["vcc.total"]
    interval = "" if np.isnan(total.low) else f" (95% interval {number(total.low)} to {number(total.high)})"
    headline = f"The challenge's total is {number(total.value)}{interval}, where its baseline has 0 and real cells 1."
    listed = ", ".join(f"{name} {number(value)}" for name, value in zip(challenge.NAMES, of_model[0], strict=True))
    result.notes["vcc"] = f"{no_total if np.isnan(total.value) else headline} The six scores are {listed}."
    summary = {"value": of_model[0], "baseline": of_baseline[0], "replicate": replicate[0], "scaled": scaled[0]}
    result.tables["vcc"] = pd.DataFrame(summary, pd.Index(challenge.NAMES, name="score"))
    columns = [challenge.NAMES[0], "expr_mse_unbiased_capped", *challenge.NAMES[2:], "expr_distance_unbiased"]
    result.tables["vcc_per_perturbation"] = pd.DataFrame(tables[0], design.index[panel], columns)


def _give_up(result: Result, reason: str) -> None:
    result.undefined(_SCORES, reason)
    result.notes["vcc"] = reason  # a verdict prints this, but not the notes of single scores


def _tests(
    setup: Setup, responses: Responses, panel: np.ndarray, scored: np.ndarray
) -> tuple[list[list[challenge.Side]], challenge.Side, challenge.Side]:
    """Test the real cells and their halves, the predicted cells, and the baseline's, all against the real controls."""
    real, predicted = responses.screen.bulks, responses.predicted.bulks
    assert real is not None and predicted is not None and setup.screen is not None
    counts = _in_memory(real.cells.matrix)
    ones = np.ones(counts.shape[1])
    totals = counts @ ones.astype(np.float32)

    def in_panel(codes: np.ndarray) -> np.ndarray:
        rows = np.flatnonzero(np.isin(codes, panel))
        return rows[np.argsort(codes[rows], kind="stable")]

    def test(treated: Rows, codes: np.ndarray, halves: np.ndarray | None = None) -> list[list[challenge.Side]]:
        halves = np.zeros((len(controls.rows) + len(codes), 0)) if halves is None else halves
        subsets = compare_groups(controls, treated, np.bincount(codes)[panel], halves, challenge.PROFILE_TOTAL)
        return [[challenge.Side(tests, scored) for tests in split] for split in subsets]

    control_rows, rows = np.flatnonzero(real.codes == len(responses.screen.true)), in_panel(real.codes)
    controls = Rows(counts, control_rows, totals[control_rows], ones)
    used = np.sort(np.append(control_rows, rows))
    labels = obs_column(setup.data, setup.screen.perturbation_key).iloc[used]
    members = {label: used[places] for label, places in labels.groupby(labels, observed=True).indices.items()}
    halves = _halves(list(members.values()), len(totals))[np.append(control_rows, rows)]
    of_real = test(Rows(counts, rows, totals[rows], ones), real.codes[rows], halves)

    its_counts, its_rows = _in_memory(predicted.cells.matrix), in_panel(predicted.codes)
    its_totals = (its_counts @ ones.astype(np.float32))[its_rows]
    of_model = test(Rows(its_counts, its_rows, its_totals, ones), predicted.codes[its_rows])

    # The baseline: control cells, drawn for each perturbation and scaled to the mean of all perturbations' mean counts.
    means = real.means * (real.depths / PROFILE_TOTAL / np.maximum(np.bincount(real.codes + 1)[1:], 1))[:, None]
    target = (means[panel] * scored).sum(axis=0, dtype=np.float64) / np.maximum(scored.sum(axis=0), 1)
    scale = target / np.where(means[-1] > 0, means[-1], np.inf)
    rng = np.random.default_rng(_SEED)
    sources = np.zeros(len(totals), int)
    for label in sorted(members, key=str):
        if real.codes[members[label][0]] in panel:
            sources[members[label]] = rng.integers(len(control_rows), size=len(members[label]))
    scaled_totals = (counts[control_rows] @ scale)[sources[rows]]
    of_baseline = test(Rows(counts, control_rows[sources[rows]], scaled_totals, scale), real.codes[rows])
    return of_real, of_model[0][0], of_baseline[0][0]


def _halves(members: list[np.ndarray], n_cells: int) -> np.ndarray:
    """Split each label's cells into equal halves, several times over. An odd cell is in neither."""
    halves = np.full((n_cells, challenge.N_SPLITS), 2, np.uint8)
    for split, seed in enumerate(np.random.SeedSequence(_SEED).generate_state(challenge.N_SPLITS)):
        rng = np.random.default_rng(int(seed))
        for rows in members:
            size = len(rows) // 2
            halves[rng.permutation(rows)[: 2 * size], split] = np.repeat([0, 1], size)
    return halves


def _in_memory(matrix: Matrix) -> sparse.csr_array:
    """Return the counts as canonical CSR, which is copied only if they are stored in another way."""
    source = matrix.source
    as_it_is = sparse.issparse(source) and source.format == "csr" and matrix.rows is None and matrix.columns is None
    if as_it_is and source.has_canonical_format and is_native(source.data):
        return sparse.csr_array(source)
    counts = sparse.vstack([sparse.csr_array(block, copy=True) for _, block in matrix.blocks()], "csr")
    counts.sum_duplicates()
    return counts
