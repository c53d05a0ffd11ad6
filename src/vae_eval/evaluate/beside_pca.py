"""Record an embedding's scores beside those of the stronger PCA."""

from collections.abc import Mapping, Sequence

import numpy as np

from vae_eval.evaluate.baseline import NAMES, NO_BASELINE
from vae_eval.metrics.jackknife import Jackknifed
from vae_eval.results import Result

OWN = "own"

_VARIANTS = {"pca": "plain_pca", "scaled_pca": "scaled_pca"}


def record_beside_pca(
    result: Result,
    names: Sequence[str],
    scores: Mapping[str, Mapping[str, Jackknifed]],
    groups: np.ndarray | None = None,
) -> str | None:
    """Record each score, `pca_<score>` and their paired difference `<score>_gain`.

    `scores` is by embedding: `OWN`, and the keys of `baselines`. Each score meets the PCA that is stronger in it.
    Returns the key of the one that is stronger in the first, if there is any.
    """
    rivals = [key for key in NAMES if key in scores]
    for name in names:
        own = scores[OWN][name]
        result.record(name, own.estimate(groups, lowest=0), "higher")
        if not rivals:
            result.undefined(_references(name), NO_BASELINE)
            continue
        best = max((scores[key][name] for key in rivals), key=lambda score: score.value)
        result.record(f"pca_{name}", best.estimate(groups, lowest=0))
        result.record(f"{name}_gain", (own - best).estimate(groups, lowest=-1))
        for key in rivals:
            result.record(f"{_VARIANTS[key]}_{name}", scores[key][name].estimate(groups, lowest=0))
    result.better |= {f"{name}_gain": "higher" for name in names if rivals}
    stronger = max(rivals, key=lambda key: scores[key][names[0]].value, default=None)
    result.params["baseline"] = stronger and NAMES[stronger]
    return stronger


def undefined_beside_pca(result: Result, names: Sequence[str], reason: str) -> Result:
    """Record why none of the scores that `record_beside_pca` writes can be had."""
    result.undefined([score for name in names for score in (name, *_references(name))], reason)
    result.better |= dict.fromkeys(names, "higher")
    return result


def _references(name: str) -> list[str]:
    return [f"pca_{name}", f"{name}_gain", *(f"{variant}_{name}" for variant in _VARIANTS.values())]
