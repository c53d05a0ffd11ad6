"""`datasets.simulate_screen`."""

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from vae_eval._docs import shared_params
from vae_eval.kernels import threads
from vae_eval.kernels.group_sums import PROFILE_TOTAL

_CONTROL = "control"
_PROGRAMMES = 5
_STATES = 4
_STATE_SD = 0.2
_LIBRARY_SD = 0.3
_THETA = 10.0
_RESPONSIVE_SHARE = 0.15
_TARGET_SPECIFIC_SHARE = 0.02
_KNOCKDOWN = -1.5
_CELLS_PER_TASK = 256


@shared_params
def simulate_screen(
    *,
    n_singles: int = 40,
    n_doubles: int = 100,
    n_null: int = 4,
    n_genes: int = 400,
    n_cells: int = 80,
    n_controls: int = 1000,
    effect: float = 0.5,
    interaction: float = 0.5,
    library: float = 2000,
    shifts: pd.DataFrame | None = None,
    rng: int | np.random.Generator | None = 0,
) -> anndata.AnnData:
    """Simulate a pooled screen of negative binomial counts, with known responses.

    A single knocks its target down, shifts five gene programmes according to the target's embedding, and shifts a
    few other genes. A double is the sum of its singles' shifts, plus an interaction that is bilinear in their
    embeddings: in part a gain on that sum (synergy or suppression), in part new programmes. So held-out singles
    can be learned from the embeddings, and held-out doubles from other doubles.

    Parameters
    ----------
    n_singles, n_doubles, n_null
        The numbers of singles with an effect, of doubles among these, and of further singles with no effect.
    n_genes, n_cells, n_controls
        The numbers of genes, of cells per perturbation, and of control cells.
    effect
        The typical shift of a gene by a programme. With 0, no perturbation does anything.
    interaction
        The size of the interactions relative to `effect`. With 0, doubles are additive.
    library
        The mean total count of a cell.
    shifts
        Perturbations × genes, to draw cells around in place of simulated effects. A gene cannot fall below zero
        and profiles are rescaled to one total, so the true shifts differ slightly from these.
    {rng}

    Returns
    -------
    Counts, with `obs["perturbation"]` (`control`, `A` or `A+B`). `varm["shifts"].T` is the table of true shifts.
    With simulated effects, `varm["embedding"]` holds each gene's embedding.

    Examples
    --------
    >>> screen = ve.datasets.simulate_screen(n_singles=10, n_doubles=20, n_null=0, n_genes=100)
    >>> screen.varm["shifts"].T.shape
    (30, 100)
    """
    rng = np.random.default_rng(rng)
    if min(n_cells, n_controls) < 1 or not library > 0:
        raise ValueError("n_cells, n_controls and library must be positive.")
    varm = {}
    if shifts is None:
        shifts, varm["embedding"] = _simulate_shifts(n_singles, n_doubles, n_null, n_genes, effect, interaction, rng)
    elif not isinstance(shifts, pd.DataFrame) or not np.isfinite(shifts.to_numpy(float)).all():
        raise ValueError("shifts must be a DataFrame of finite numbers, perturbations × genes.")
    shifts = shifts.drop(_CONTROL, errors="ignore")
    labels = [_CONTROL, *shifts.index.astype(str)]
    genes = shifts.columns.astype(str)

    control = rng.lognormal(0, 1, len(genes))
    control *= PROFILE_TOTAL / control.sum()
    rates = np.expm1(np.maximum(np.log1p(control) + np.vstack([np.zeros(len(genes)), shifts.to_numpy(float)]), 0))
    rates *= PROFILE_TOTAL / rates.sum(axis=1, keepdims=True)
    codes = rng.permutation(np.repeat(np.arange(len(labels)), [n_controls] + [n_cells] * len(shifts)))
    counts = _sample_counts((rates * library / PROFILE_TOTAL).astype(np.float32), codes, rng)

    true = pd.DataFrame((np.log1p(rates[1:]) - np.log1p(rates[0])).T, genes, labels[1:])
    obs = pd.DataFrame(
        {"perturbation": pd.Categorical.from_codes(codes, labels)}, [f"cell{i}" for i in range(len(codes))]
    )
    return anndata.AnnData(counts, obs, pd.DataFrame(index=genes), varm={**varm, "shifts": true})


def _simulate_shifts(
    n_singles: int,
    n_doubles: int,
    n_null: int,
    n_genes: int,
    effect: float,
    interaction: float,
    rng: np.random.Generator,
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the shifts, and the genes' embeddings."""
    n_targets = n_singles + n_null
    if (
        min(n_singles, n_doubles, n_null) < 0
        or not 0 < n_targets <= n_genes
        or 2 * n_doubles > n_singles * (n_singles - 1)
    ):
        raise ValueError(
            f"{n_genes} genes cannot carry {n_singles} singles, {n_null} null singles and {n_doubles} doubles. "
            "Each single needs a gene, and each double its own pair of singles."
        )

    def patterns(n_rows: int, share: float) -> np.ndarray:
        return effect * rng.normal(size=(n_rows, n_genes)) * (rng.random((n_rows, n_genes)) < share)

    embedding = rng.normal(size=(n_genes, _PROGRAMMES))
    embedding[n_singles:n_targets] = 0
    activity = embedding[:n_singles]
    singles = activity @ patterns(_PROGRAMMES, _RESPONSIVE_SHARE) + patterns(n_singles, _TARGET_SPECIFIC_SHARE) / 2
    singles = singles / 2 + _KNOCKDOWN * effect * np.eye(n_singles, n_genes)
    pairs = np.column_stack(np.triu_indices(n_singles, 1))
    first, second = pairs[np.sort(rng.choice(len(pairs), n_doubles, replace=False))].T
    joint = interaction * activity[first] * activity[second]
    gain = 1 + np.tanh(joint[:, :1]) / 2
    doubles = gain * (singles[first] + singles[second]) + joint @ patterns(_PROGRAMMES, _RESPONSIVE_SHARE)

    genes = [f"G{i}" for i in range(n_genes)]
    labels = genes[:n_targets] + ["+".join(sorted((genes[a], genes[b]))) for a, b in zip(first, second, strict=True)]
    return pd.DataFrame(np.vstack([singles, np.zeros((n_null, n_genes)), doubles]), labels, genes), embedding


def _sample_counts(means: np.ndarray, codes: np.ndarray, rng: np.random.Generator) -> sparse.csr_matrix:
    """Draw cells that vary in state and depth. Every factor has mean 1, so `means` stay the expected counts."""
    loadings = rng.normal(0, _STATE_SD / np.sqrt(_STATES), (_STATES, means.shape[1])).astype(np.float32)

    def draw(task: tuple[slice, np.random.Generator]) -> sparse.csr_matrix:
        span, stream = task
        cells = codes[span]
        states = stream.standard_normal((len(cells), _STATES), np.float32) @ loadings - (loadings**2).sum(axis=0) / 2
        depths = stream.normal(-(_LIBRARY_SD**2) / 2, _LIBRARY_SD, (len(cells), 1)).astype(np.float32)
        rates = (
            means[cells] * np.exp(states + depths) * stream.standard_gamma(_THETA, states.shape, np.float32) / _THETA
        )
        return sparse.csr_matrix(stream.poisson(rates).astype(np.float32))

    spans = threads.spans(len(codes), _CELLS_PER_TASK)
    return sparse.vstack(threads.run(draw, list(zip(spans, rng.spawn(len(spans)), strict=True)), "Simulating"), "csr")
