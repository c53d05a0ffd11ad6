"""Make the model's calls, and hold them against the counts of the checking cells."""

from collections.abc import Iterator
from dataclasses import dataclass, fields

import numpy as np

from vae_eval.evaluate.differential.cells import Counted, Division
from vae_eval.evaluate.differential.decoding import Decoded
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.kernels import threads
from vae_eval.metrics.differential import support
from vae_eval.metrics.differential.calls import called, change_probabilities, pairs, pseudocount
from vae_eval.metrics.differential.fold_changes import BLOCKS, Contrasts

_LARGEST_LOG = 80.0
_FEWEST_COUNTS = 5
_WELL_COUNTED = 0.75


@dataclass(frozen=True)
class Calls:
    """The calls of one group against the rest.

    Attributes
    ----------
    genes, probabilities
        The called genes, and the model's probability of a change, which is negative for a fall.
    n_between_halves
        How many genes are called between two random halves of the group.
    """

    genes: np.ndarray
    probabilities: np.ndarray
    n_between_halves: int


@dataclass(frozen=True)
class Support:
    """What the counts say of one comparison's calls.

    Attributes
    ----------
    chances
        Each call's chance to be false: from all checking cells, then with each block of them left out.
    totals
        Each gene's sum over all cells. Where that is 0 the gene is not expressed, and the call is false.
    tested
        Whether the checking cells have enough counts of the gene to bear on the call.
    """

    chances: np.ndarray
    totals: np.ndarray
    tested: np.ndarray

    @classmethod
    def pooled(cls, parts: list[Support]) -> Support:
        """Join the calls of several comparisons."""
        return cls(*(np.concatenate([getattr(part, f.name) for part in parts], axis=-1) for f in fields(cls)))


def make_calls(
    setup: Setup, contrasts: Contrasts, division: Division, counted: Counted, decoded: Decoded
) -> list[Calls]:
    """Call genes in each comparison. Of two groups, the second's calls mirror the first's."""
    groups, n_pairs = decoded.groups, setup.preset.differential_pairs
    draws = np.exp(np.clip(decoded.draws, -_LARGEST_LOG, _LARGEST_LOG)) if contrasts.logged else decoded.draws
    n_draws = np.bincount(groups)
    peaks = np.array([part.max(axis=0) for part in np.split(draws, np.cumsum(n_draws)[:-1])])
    n_cells = np.array([len(a) + len(b) for a, b in zip(division.checking, division.given, strict=True)])
    mean_counts = contrasts.sides(counted.values / n_cells[:, None])
    streams = setup.rng(Stream.DIFFERENTIAL_RESAMPLING).spawn(contrasts.n_compared)

    def compare(group: int) -> Calls:
        own, even, rng = groups == group, decoded.blocks % 2 == 0, streams[group]
        highest = np.array([peaks[group], np.delete(peaks, group, axis=0).max(axis=0)])
        offset = 0.0 if contrasts.logged else pseudocount(highest, mean_counts[:, group])
        rest = (contrasts.rest[group] / n_draws)[groups]
        probabilities = change_probabilities(draws, *pairs(own, rest, n_pairs, rng), offset)
        halves = change_probabilities(draws, *pairs(own & even, own & ~even, n_pairs // 5, rng), offset)
        genes = np.flatnonzero(called(probabilities))
        return Calls(genes, probabilities[genes], int(called(halves).sum()))

    calls = threads.run(compare, range(contrasts.n_compared))
    if contrasts.n_compared == len(contrasts.sizes) == 2:
        calls[1] = Calls(calls[0].genes, -calls[0].probabilities, calls[1].n_between_halves)
    return calls


def check_calls(contrasts: Contrasts, counted: Counted, decoded: Decoded, calls: list[Calls]) -> list[Support]:
    """Weigh each comparison's calls against the checking cells."""
    checking, totals = counted.checking, counted.values.sum(axis=0)
    claims = contrasts.fold_changes(decoded.sums.levels(), pseudocount=1e-20)
    tested = checking.totals[0].sum(axis=0) >= _FEWEST_COUNTS
    well_counted = totals >= np.quantile(totals, _WELL_COUNTED)
    unchanged = np.median(contrasts.fold_changes(checking.levels()[:, well_counted]), axis=1)
    inverse = 1 / checking.totals[1][:, None]
    # Where no count was seen, the variance is not zero: it is at least that of one value of 1.
    variances = np.maximum(counted.variances, inverse**2) if contrasts.logged else counted.variances
    variances = np.stack([variances[: contrasts.n_compared], contrasts.rest**2 @ variances])
    poisson = 1 / np.stack([inverse[: contrasts.n_compared], contrasts.rest**2 @ inverse])
    sides = [contrasts.sides(checking.levels(block)) for block in (None, *range(BLOCKS))]

    def chances(group: int, genes: np.ndarray, signs: np.ndarray) -> Iterator[np.ndarray]:
        noise = variances[:, group, genes].astype(np.float64)
        # The exposures at which Poisson counts would be as noisy as these.
        exposures = np.minimum(poisson[:, group], (sides[0][:, group, genes] + 1e-20) / (noise + 1e-40))
        for each, kept in zip(sides, [1, *[1 - 1 / BLOCKS] * BLOCKS], strict=True):
            levels = each[:, group, genes].astype(np.float64)
            evidence = (
                support.from_means(levels[0] - levels[1], noise.sum(axis=0) / kept)
                if contrasts.logged
                else support.from_counts(levels, exposures * kept)
            )
            yield support.false_chances(signs, claims[group, genes], evidence, unchanged[group])

    def check(group: int) -> Support:
        genes, signs = calls[group].genes, np.sign(calls[group].probabilities)
        false = np.ones((BLOCKS + 1, len(genes)))
        if (expressed := totals[genes] > 0).any():
            false[:, expressed] = list(chances(group, genes[expressed], signs[expressed]))
        return Support(false, totals[genes], tested[genes])

    return threads.run(check, range(contrasts.n_compared))
