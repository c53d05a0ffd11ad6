"""Compare generated and reconstructed cells with real held-out ones, between a floor and a null."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from vae_eval.data.labels import Labels
from vae_eval.data.storage.matrix import Block
from vae_eval.evaluate.intrinsic import likelihood
from vae_eval.evaluate.setup.holdout.claimed import Holdout
from vae_eval.evaluate.setup.preprocessing import Normalised
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.kernels import threads
from vae_eval.kernels.products import compressed
from vae_eval.metrics.intrinsic import generated, moments
from vae_eval.metrics.labels.discriminant import Discriminant
from vae_eval.metrics.linalg.pca import fit_pca
from vae_eval.metrics.stats import intervals
from vae_eval.models import passes
from vae_eval.models.interface import NotFiniteError
from vae_eval.results import Estimate, Result
from vae_eval.results.scores import GENERATED

ALL_SCORES = [
    *(prefix + name for prefix in ("", "reconstructed_", "floor_", "shuffled_") for name in GENERATED),
    "frechet_position", "reconstructed_frechet_position", "relative_recall", "rarest_label_share",
]  # fmt: skip
FEWEST_CELLS = 40

_DEPTH = 10_000  # scaling to the median would let noise in a few abundant genes outweigh the cell types
_COMPONENTS = 30
_PCA_CELLS = 2_000
_PCA_FEATURES = 2_000
_JACKKNIFE_GROUPS = 20
_REPLICATES = (Stream.GENERATED_1, Stream.GENERATED_2, Stream.GENERATED_3, Stream.GENERATED_4)
FEWEST_OF_A_LABEL = 20


@dataclass(frozen=True)
class _Sample:
    """Cells in the space where distances are taken, and their genes' summary."""

    points: np.ndarray
    genes: moments.GeneSummary


class _Space:
    """A PCA of real cells that are in none of the compared samples; counts are log-normalised first."""

    def __init__(self, source: Normalised, block: Block) -> None:
        if block.shape[1] > _PCA_FEATURES:
            variance = moments.GeneSummary.of(source.transform(block)).variance
            source = replace(source, genes=np.sort(np.argsort(-variance, kind="stable")[:_PCA_FEATURES]))
        self.normalised = source.transform
        block = source.transform(block)
        self.pca = fit_pca(block, _COMPONENTS)
        self.reference = self.pca.project(block)

    def sample(self, block: Block) -> _Sample:
        """Project and summarise cells."""
        return _Sample(self.pca.project(self.normalised(block)), moments.GeneSummary.of(block))


def sample_cells(setup: Setup, holdout: Holdout, usable: np.ndarray) -> tuple[np.ndarray, np.ndarray] | str:
    """Sample and prefetch held-out cells to compare, and others for reference; or say why there are too few, if any."""
    held_out = np.flatnonzero(usable & holdout.test)
    if len(held_out) < likelihood.FEWEST_CELLS:
        return ""
    size = min(len(held_out), usable.sum() // 3, setup.preset.generated_cells)
    if size < FEWEST_CELLS:
        return (
            f"Generated cells are compared with at least {FEWEST_CELLS} held-out cells, out of {3 * FEWEST_CELLS} "
            f"in all, and there are {len(held_out):,} out of {usable.sum():,}. Hold out more cells."
        )
    rows = setup.sample(held_out, size, Stream.COMPARED_CELLS, "compared cells")
    others = usable.copy()
    others[rows] = False
    rest = setup.sample(np.flatnonzero(others), size + _PCA_CELLS, Stream.REFERENCE_CELLS, "reference cells")
    setup.inputs.prefetch(rows, rest)
    return rows, rest


def compare_cells(setup: Setup, result: Result, name: str, samples: tuple[np.ndarray, np.ndarray] | str) -> None:
    """Record how one modality's generated cells compare with the real ones from `sample_cells`."""
    if isinstance(samples, str):
        return result.undefined(ALL_SCORES, samples)
    inputs, (rows, rest) = setup.inputs, samples
    kind, size, features = inputs.kinds[name], len(rows), inputs.without_gaps[name][1]

    def read(these: np.ndarray) -> Block:
        block = inputs.read_without_gaps(name, these)
        return (
            block
            if kind == "continuous"
            else sparse.csr_array(block if kind == "counts" else block > 0, dtype=np.float32)
        )

    source = Normalised(inputs.matrices[name], "counts" if kind == "counts" else "signed", _DEPTH)
    streams = () if "prior" in inputs.model.limits else _REPLICATES[: setup.preset.generated_cells // size]
    space, reconstructed, *drawn = inputs.side_by_side(
        lambda: _Space(source, read(rest[size:])),
        partial(_draw, setup, name, rows, Stream.RECONSTRUCTED, from_prior=False),
        *(partial(_draw, setup, name, rows, stream, from_prior=True) for stream in streams),
    )
    real = space.sample(read(rows))
    bandwidth = generated.median_distance(real.points) if space.reference.shape[1] else 0
    if not bandwidth > 0:
        return result.undefined(ALL_SCORES, "Most of the real cells are identical, so there is no variety to compare.")

    # Both samples of the floor come from one pool, so that a held-out set unlike the rest cannot raise it.
    pool = setup.shuffled(np.concatenate([rows, rest[:size]]), Stream.REAL_AGAINST_REAL)
    blocks = [read(pool[:size]), read(pool[size:]), reconstructed, *drawn]
    shuffled, (first, second, reconstructed, *drawn) = threads.side_by_side(
        lambda: space.pca.project(_shuffle_genes(space.normalised(blocks[1]), setup.rng(Stream.SHUFFLED_GENES))),
        lambda: threads.run(space.sample, blocks),
    )
    pairs = {"floor_": [(first, second)], "shuffled_": [(first, replace(second, points=shuffled))]}
    if drawn:
        pairs[""] = [(real, sample) for sample in drawn]
    pairs["reconstructed_"] = [(real, reconstructed)]

    jobs = [pair for replicates in pairs.values() for pair in replicates]
    compared = iter(threads.run(lambda pair: _compare(*pair, bandwidth, kind), jobs))
    frechet = {prefix: _record(result, prefix, [next(compared) for _ in group]) for prefix, group in pairs.items()}
    _record_positions(result, frechet, size)
    if "" in pairs:
        _record_labels(result, setup.labels, rest[size:], space, real, [sample for _, sample in pairs[""]])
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
        inputs.matrices[name].features[features].rename("gene"),
    )


def _draw(setup: Setup, name: str, rows: np.ndarray, stream: Stream, *, from_prior: bool) -> Block:
    blocks = []

    def keep(draw: passes.Draw) -> None:
        drawn = draw.likelihood.sample(draw.rng, setup.inputs.without_gaps[name][1])
        if not np.isfinite(drawn).all():
            raise NotFiniteError("NaN or infinite values when it decodes some latent vectors")
        continuous = setup.inputs.kinds[name] == "continuous"
        blocks.append(drawn if continuous else compressed(np.ascontiguousarray(drawn, np.float32)))

    passes.generate(setup.inputs, name, rows, setup.rng(stream), keep, from_prior=from_prior)
    return sparse.vstack(blocks, format="csr") if sparse.issparse(blocks[0]) else np.concatenate(blocks)


def _shuffle_genes(block: Block, rng: np.random.Generator) -> Block:
    """Rotate each gene over the cells, which are in random order, by a step of its own."""
    block = sparse.csc_array(block)
    steps = np.repeat(rng.integers(block.shape[0], size=block.shape[1]), np.diff(block.indptr))
    rows = ((block.indices + steps) % block.shape[0]).astype(block.indices.dtype)
    return sparse.csc_array((block.data, rows, block.indptr), block.shape).tocsr()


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
    estimates: dict[str, Estimate] = {name: Estimate(value) for name, value in pd.DataFrame(genes).mean().items()}
    estimates |= {
        "mmd": intervals.of_jackknife(mmd[0], mmd[1:]),
        "frechet": intervals.of_jackknife(frechet[0], frechet[1:]),
    }
    for name, marks in balls[0].items():
        estimates[name] = intervals.of_share(np.mean([ball[name] for ball in balls]), len(marks))
    for name, estimate in estimates.items():
        reason = f"{name} is undefined for these values: it needs genes that differ in it, and the trend needs counts."
        result.record(prefix + name, estimate, or_else=reason)
    return frechet


def _record_positions(result: Result, frechet: dict[str, np.ndarray], size: int) -> None:
    """Place the distances between floor (0) and null (1), where those two can be told apart."""
    span = frechet["shuffled_"] - frechet["floor_"]
    for prefix in frechet.keys() & {"", "reconstructed_"}:
        if intervals.of_jackknife(span[0], span[1:]).low > 0:
            position = (frechet[prefix] - frechet["floor_"]) / span
            estimate = intervals.of_jackknife(position[0], position[1:])
            result.record(f"{prefix}frechet_position", estimate)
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
    classify = Discriminant(space.reference[known >= 0], known[known >= 0]).classify
    real_counts, generated_counts = (
        np.bincount(classify(x), minlength=len(labels.names)) for x in (real.points, everything)
    )
    table = pd.DataFrame(
        {"real_share": real_counts / len(real.points), "generated_share": generated_counts / len(everything)},
        pd.Index(labels.names, name="label"),
    )
    result.tables["per_label"] = table
    common = np.flatnonzero(real_counts >= FEWEST_OF_A_LABEL)
    if len(common) < 2:
        reason = f"To check that each cell type is generated, two of them need {FEWEST_OF_A_LABEL} held-out cells."
        return result.undefined(["rarest_label_share"], reason)
    # Half a cell keeps the logarithm finite for a label that is never generated.
    ratios = (generated_counts[common] + 0.5) / len(everything) / table["real_share"].to_numpy()[common]
    rarest = common[ratios.argmin()]
    log_ratio = intervals.around(
        np.log(ratios.min()), np.sqrt(1 / (generated_counts[rarest] + 0.5) + 1 / real_counts[rarest])
    )
    result.record("rarest_label_share", Estimate(*np.exp(log_ratio)))
    result.params["rarest_label"] = labels.names[rarest]
