"""`datasets.simulate_counts`."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse, special

from vae_eval._docs import shared_params
from vae_eval.kernels.threads import spans

_STATES = 3
_STATE_EFFECT = 0.2
_LIBRARY_SPREAD = 0.3


@shared_params
def simulate_counts(
    n_cells: int = 3000,
    n_genes: int = 500,
    *,
    n_types: int = 6,
    n_batches: int = 1,
    type_effect: float = 0.5,
    batch_effect: float = 0.5,
    depth: float = 1000,
    inverse_dispersion: float = 5,
    rng: int | np.random.Generator | None = 0,
) -> AnnData:
    """Simulate negative binomial counts with known cell types and batches.

    A cell's log expression is the sum of a baseline, its type's effect, its batch's effect and three
    continuous states. Types and batches are drawn independently, with equal probability.

    Parameters
    ----------
    n_cells, n_genes, n_types, n_batches
        The sizes.
    type_effect, batch_effect
        The standard deviation, over genes, of each type's and each batch's effect on log expression.
    depth
        The median of a cell's expected total count.
    inverse_dispersion
        θ of the negative binomial, whose variance is μ + μ²/θ.
    {rng}

    Returns
    -------
    Sparse counts, with `obs["cell_type"]`, and `obs["batch"]` if there are several.

    Examples
    --------
    >>> adata = ve.datasets.simulate_counts(n_batches=12, type_effect=0.25, batch_effect=0.8)
    """
    if min(n_cells, n_genes, n_types, n_batches) < 1 or min(depth, inverse_dispersion) <= 0:
        raise ValueError("The sizes, depth and inverse_dispersion must all be positive.")
    generator = np.random.default_rng(rng)
    baseline = generator.normal(size=n_genes)
    by_type = generator.normal(0, type_effect, (n_types, n_genes))
    by_batch = generator.normal(0, batch_effect, (n_batches, n_genes))
    by_state = generator.normal(0, _STATE_EFFECT, (_STATES, n_genes))
    types, batches = generator.integers(n_types, size=n_cells), generator.integers(n_batches, size=n_cells)
    blocks = []
    for span in spans(n_cells, 2048):
        n = span.stop - span.start
        logits = (
            baseline + by_type[types[span]] + by_batch[batches[span]] + generator.normal(size=(n, _STATES)) @ by_state
        )
        means = special.softmax(logits, axis=1) * depth * generator.lognormal(0, _LIBRARY_SPREAD, (n, 1))
        counts = generator.poisson(generator.gamma(inverse_dispersion, means / inverse_dispersion))
        blocks.append(sparse.csr_matrix(counts.astype(np.float32)))
    obs = pd.DataFrame(index=[f"cell_{i}" for i in range(n_cells)])
    obs["cell_type"] = pd.Categorical.from_codes(types, [f"type_{i}" for i in range(n_types)])
    if n_batches > 1:
        obs["batch"] = pd.Categorical.from_codes(batches, [f"batch_{i}" for i in range(n_batches)])
    return AnnData(sparse.vstack(blocks, format="csr"), obs, pd.DataFrame(index=[f"gene_{i}" for i in range(n_genes)]))
