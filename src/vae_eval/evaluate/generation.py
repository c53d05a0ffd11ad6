"""Hold generated and reconstructed cells against real held-out ones, between a floor and a null."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from vae_eval.data.labels import Labels
from vae_eval.data.scale import log_normalise
from vae_eval.evaluate.context import Context
from vae_eval.kernels import threads
from vae_eval.metrics import generated, intervals, moments
from vae_eval.metrics.pca import fit_pca
from vae_eval.models import passes
from vae_eval.models.interface import NotFiniteError
from vae_eval.results import Estimate, Result
from vae_eval.results.objects import Direction

SCORES: dict[str, Direction | None] = {
    "mean_r": "higher", "variance_r": "higher", "zeros_r": "higher", "trend_error": "lower", "mmd": "lower",
    "frechet": "lower", "precision": "higher", "recall": "higher", "coverage": "higher",
}  # fmt: skip
ALL_SCORES = [
    *(prefix + name for prefix in ("", "reconstructed_", "floor_", "shuffled_") for name in SCORES),
    "frechet_position", "reconstructed_frechet_position", "relative_recall", "rarest_label_share",
]  # fmt: skip
FEWEST_CELLS = 40

_DEPTH = 10_000  # scaling to the median would let noise in a few abundant genes outweigh the cell types
_COMPONENTS = 30
_PCA_CELLS = 2_000
_PCA_FEATURES = 2_000
_JACKKNIFE_GROUPS = 20
_MOST_REPLICATES = 4
FEWEST_OF_A_LABEL = 20


@dataclass(frozen=True)
class _Sample:
    """Cells in the space where distances are taken, and their genes' summary."""

    points: np.ndarray
    genes: moments.GeneSummary


class _Space:
    """A PCA of real cells that are in none of the compared samples; counts are log-normalised first."""

    def __init__(self, block: Any, kind: str) -> None:
        self._kind = kind
        self._features: slice | np.ndarray = slice(None)
        if block.shape[1] > _PCA_FEATURES:
            spread = moments.GeneSummary.of(self.normalised(block)).variance
            self._features = np.sort(np.argsort(-spread, kind="stable")[:_PCA_FEATURES])
        self.pca = fit_pca(self.normalised(block), _COMPONENTS)
        self.reference = self.pca.project(self.normalised(block))

    def normalised(self, block: Any) -> Any:
        """Put cells on the scale, and the features, of the PCA."""
        block = log_normalise(block, _DEPTH) if self._kind == "counts" else block
        return block if isinstance(self._features, slice) else block[:, self._features]

    def sample(self, block: Any) -> _Sample:
        """Place and summarise cells."""
        return _Sample(self.pca.project(self.normalised(block)), moments.GeneSummary.of(block))


def compared_cells(context: Context, held_out: np.ndarray, usable: np.ndarray) -> tuple[np.ndarray, np.ndarray] | str:
    """Draw held-out cells to compare, and other `usable` ones for reference, or say why there are too few."""
    size = min(len(held_out), len(usable) // 3, context.preset.generated_cells)
    if size < FEWEST_CELLS:
        return (
            f"Generated cells are compared with at least {FEWEST_CELLS} held-out cells, out of {3 * FEWEST_CELLS} "
            f"in all, and there are {len(held_out):,} out of {len(usable):,}. Hold out more cells."
        )
    rows = context.sample(held_out, size, "compared cells")
    return rows, context.sample(np.setdiff1d(usable, rows), size + _PCA_CELLS, "reference cells")


def compare_cells(
    context: Context, result: Result, name: str, rows: np.ndarray, rest: np.ndarray, labels: Labels | None
) -> None:
    """Record in `result` how one modality's generated cells compare, given the `compared_cells`."""
    inputs, kind, size = context.inputs, context.inputs.kinds[name], len(rows)

    def read(these: np.ndarray) -> Any:
        block = inputs.read(name, these)
        return (
            block
            if kind == "continuous"
            else sparse.csr_array(block if kind == "counts" else block > 0, dtype=np.float32)
        )

    space = _Space(read(rest[size:]), kind)
    real = space.sample(read(rows))
    bandwidth = generated.median_distance(real.points) if space.reference.shape[1] else 0
    if not bandwidth > 0:
        return result.undefined(ALL_SCORES, "Most of the real cells are identical, so there is no variety to compare.")

    # Both samples of the floor come from one pool, so that a held-out set unlike the rest cannot raise it.
    pool = context.sample(np.concatenate([rows, rest[:size]]), 2 * size, "floor")
    first, second_block = space.sample(read(pool[:size])), read(pool[size:])
    second = space.sample(second_block)
    shuffled = space.pca.project(_shuffle_genes(space.normalised(second_block), context.rng("shuffled genes")))
    pairs = {"floor_": [(first, second)], "shuffled_": [(first, replace(second, points=shuffled))]}
    n_replicates = min(_MOST_REPLICATES, context.preset.generated_cells // size)
    for prefix, replicates in (("", n_replicates), ("reconstructed_", 1)):
        if prefix or "prior" not in inputs.model.limits:
            blocks = (
                _draw(context, name, rows, f"{prefix}generated {i}", from_prior=not prefix) for i in range(replicates)
            )
            pairs[prefix] = [(real, space.sample(block)) for block in blocks]

    jobs = [pair for found in pairs.values() for pair in found]
    compared = iter(threads.run(lambda pair: _compare(*pair, bandwidth, kind), jobs))
    frechet = {prefix: _record(result, prefix, [next(compared) for _ in found]) for prefix, found in pairs.items()}
    _record_positions(result, frechet, size)
    if "" in pairs:
        _record_labels(result, labels, rest[size:], space, real, [sample for _, sample in pairs[""]])
    else:
        result.undefined([score for score in ALL_SCORES if score not in result.estimates], inputs.model.limits["prior"])
    sources = {
        "real": real,
        **{s: pairs[p][0][1] for s, p in (("generated", ""), ("reconstructed", "reconstructed_")) if p in pairs},
    }
    result.tables["per_gene"] = pd.DataFrame(
        {
            f"{source}_{what}": values
            for source, sample in sources.items()
            for what, values in vars(sample.genes).items()
        },
        inputs.matrices[name].features.rename("gene"),
    )


def _draw(context: Context, name: str, rows: np.ndarray, purpose: str, *, from_prior: bool) -> Any:
    blocks = []

    def keep(draw: passes.Draw) -> None:
        drawn = draw.likelihood.sample(draw.rng)
        if not np.isfinite(drawn).all():
            raise NotFiniteError("NaN or infinite values when it decodes some latent vectors")
        blocks.append(drawn if context.inputs.kinds[name] == "continuous" else _compressed(drawn))

    passes.generate(context.inputs, name, rows, context.rng(purpose), keep, from_prior=from_prior)
    return sparse.vstack(blocks, format="csr") if sparse.issparse(blocks[0]) else np.concatenate(blocks)


def _compressed(block: np.ndarray) -> Any:
    """Convert to CSR, several times as fast as SciPy's route through coordinates."""
    found = np.flatnonzero(block != 0)
    starts = np.searchsorted(found, np.arange(len(block) + 1) * block.shape[1])
    return sparse.csr_array((block.ravel()[found], found % block.shape[1], starts), block.shape)


def _shuffle_genes(block: Any, rng: np.random.Generator) -> Any:
    """Rotate each gene over the cells, which are in random order, by a step of its own."""
    block = sparse.coo_array(block)
    steps = rng.integers(block.shape[0], size=block.shape[1])
    return sparse.csr_array((block.data, ((block.row + steps[block.col]) % block.shape[0], block.col)), block.shape)


class _Comparison(NamedTuple):
    genes: dict[str, float]
    frechet: np.ndarray
    mmd: np.ndarray
    balls: dict[str, np.ndarray]


def _compare(real: _Sample, other: _Sample, bandwidth: float, kind: str) -> _Comparison:
    return _Comparison(
        moments.agreement(real.genes, other.genes, counts=kind == "counts"),
        generated.frechet_jackknife(real.points, other.points, _JACKKNIFE_GROUPS),
        generated.mmd_jackknife(real.points, other.points, bandwidth, _JACKKNIFE_GROUPS),
        generated.in_balls(real.points, other.points, generated.NEIGHBOURS),
    )


def _record(result: Result, prefix: str, replicates: list[_Comparison]) -> np.ndarray:
    """Record every score, averaged over the replicates, and return the Fréchet distance with its jackknife."""
    genes, frechets, mmds, balls = zip(*replicates, strict=True)
    frechet, mmd = np.mean(frechets, axis=0), np.mean(mmds, axis=0)
    found: dict[str, Estimate] = {name: Estimate(value) for name, value in pd.DataFrame(genes).mean().items()}
    found |= {
        "mmd": intervals.of_jackknife(mmd[0], mmd[1:]),
        "frechet": intervals.of_jackknife(frechet[0], frechet[1:]),
    }
    for name, marks in balls[0].items():
        found[name] = intervals.of_share(np.mean([ball[name] for ball in balls]), len(marks))
    for name, estimate in found.items():
        reason = f"{name} is undefined for these values: it needs genes that differ in it, and the trend needs counts."
        result.record(prefix + name, estimate, None if prefix else SCORES[name], or_else=reason)
    return frechet


def _record_positions(result: Result, frechet: dict[str, np.ndarray], size: int) -> None:
    """Place the distances between floor (0) and null (1), where those two can be told apart."""
    span = frechet["shuffled_"] - frechet["floor_"]
    for prefix in frechet.keys() & {"", "reconstructed_"}:
        if intervals.of_jackknife(span[0], span[1:]).low > 0:
            position = (frechet[prefix] - frechet["floor_"]) / span
            estimate = intervals.of_jackknife(position[0], position[1:])
            result.record(f"{prefix}frechet_position", estimate, None if prefix else "lower")
        else:
            reason = (
                f"With {size:,} held-out cells, real cells cannot be told from cells with shuffled genes, "
                "so generated cells cannot be judged. Hold out more cells."
            )
            result.undefined([f"{prefix}frechet_position"], reason)
    if "" in frechet:
        floor = result.estimates["floor_recall"].value
        result.record("relative_recall", Estimate(*(np.divide(result.estimates["recall"], floor or np.nan))))


def _record_labels(
    result: Result, labels: Labels | None, rows: np.ndarray, space: _Space, real: _Sample, samples: list[_Sample]
) -> None:
    """Count each label among real and generated cells, both as a discriminant of the reference cells sees them."""
    if labels is None or labels.codes[rows].max() < 0:
        return result.undefined(["rarest_label_share"], "Pass label_key to check that every cell type is generated.")
    known = labels.codes[rows]
    everything = np.concatenate([sample.points for sample in samples])
    classify = generated.discriminant(space.reference[known >= 0], known[known >= 0])
    real_counts, made_counts = (
        np.bincount(classify(x), minlength=len(labels.names)) for x in (real.points, everything)
    )
    table = pd.DataFrame(
        {"real_share": real_counts / len(real.points), "generated_share": made_counts / len(everything)},
        pd.Index(labels.names, name="label"),
    )
    result.tables["per_label"] = table
    common = np.flatnonzero(real_counts >= FEWEST_OF_A_LABEL)
    if len(common) < 2:
        reason = f"To check that each cell type is generated, two of them need {FEWEST_OF_A_LABEL} held-out cells."
        return result.undefined(["rarest_label_share"], reason)
    # Half a cell keeps the logarithm finite for a label that is never generated.
    ratios = (made_counts[common] + 0.5) / len(everything) / table["real_share"].to_numpy()[common]
    rarest = common[ratios.argmin()]
    log_ratio = intervals.around(
        np.log(ratios.min()), np.sqrt(1 / (made_counts[rarest] + 0.5) + 1 / real_counts[rarest])
    )
    result.record("rarest_label_share", Estimate(*np.exp(log_ratio)), "higher")
    result.params["rarest_label"] = labels.names[rarest]
