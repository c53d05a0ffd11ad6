"""Record an embedding's scores beside those of the stronger PCA."""

from collections.abc import Mapping

import numpy as np

from vae_eval.evaluate.setup.baseline import NAMES, NO_BASELINE
from vae_eval.evaluate.setup.paired import Paired, PairedResult
from vae_eval.metrics.stats.jackknife import Jackknifed
from vae_eval.results.scores import Score, by_name

TESTED = "embedding"

_PREFIXES = {"pca": "plain_pca", "scaled_pca": "scaled_pca"}


def record_against_pca(
    result: PairedResult,
    scores: Mapping[str, Score],
    values: Mapping[str, Mapping[str, Jackknifed]],
    groups: np.ndarray | None = None,
) -> str | None:
    """Record each score, `pca_<score>` of the PCA that is stronger in it, and their paired difference `<score>_gain`.

    `values` is by embedding: `TESTED`, and the keys of `baselines`. Returns the PCA that is stronger in the first
    score, if there is any.
    """
    pcas = [key for key in NAMES if key in values]
    for name, score in scores.items():
        tested = values[TESTED][name]
        result.record(name, tested.estimate(groups, score.low))
        result.paired[name] = Paired(tested, groups)
        if not pcas:
            result.undefined(_references(name), NO_BASELINE)
            continue
        best = max((values[key][name] for key in pcas), key=lambda pca: pca.value)
        result.record(f"pca_{name}", best.estimate(groups, score.low))
        result.record(f"{name}_gain", (tested - best).estimate(groups, score.gain().low))
        for key in pcas:
            result.record(f"{_PREFIXES[key]}_{name}", values[key][name].estimate(groups, score.low))
    result.show(by_name(*scores.values(), *(score.gain() for score in scores.values() if pcas)))
    stronger = max(pcas, key=lambda key: values[key][next(iter(scores))].value, default=None)
    result.params["baseline"] = stronger and NAMES[stronger]
    return stronger


def undefined_against_pca(result: PairedResult, scores: Mapping[str, Score], reason: str) -> PairedResult:
    """Record why none of the scores that `record_against_pca` writes can be computed."""
    result.undefined([column for name in scores for column in (name, *_references(name))], reason)
    result.show(scores)
    return result


def _references(name: str) -> list[str]:
    return [f"pca_{name}", f"{name}_gain", *(f"{prefix}_{name}" for prefix in _PREFIXES.values())]
