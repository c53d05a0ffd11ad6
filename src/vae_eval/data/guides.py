"""Recognise labels that name guides, several of which share one target."""

import re
from collections import Counter
from collections.abc import Container, Iterable

import numpy as np
import pandas as pd

from vae_eval.data.labels import Labels, encode
from vae_eval.data.names import listing

_GUIDE = r"(?:g|sg|(?i:guide|s?grna))"
# STAT1g2, STAT1_sg2 and STAT1-guide-2; sgSTAT1_2; sg2_STAT1; STAT1_ and a protospacer.
_GUIDE_NAMES = [
    re.compile(rf"(.*?[A-Z0-9])[-_. ]?{_GUIDE}[-_. ]?\d+"),
    re.compile(rf"(.+?)[-_. ](?:{_GUIDE}|G|SG)[-_. ]?\d+"),
    re.compile(rf"{_GUIDE}[-_. ]?([A-Z].*?)[-_.#]\d+"),
    re.compile(rf"{_GUIDE}\d+[-_. ](.+)"),
    re.compile(r"(.+?)[-_.|][ACGT]{17,}"),
]
# STAT1-2, STAT1 (2), STAT1_b, STAT1_pDS002 and shSTAT1-2.
_NUMBERED = re.compile(r"(?:s[ghi](?=[A-Z]))?(.+?)[-_.#|: (]+(?:(?:[a-z][A-Za-z]{0,3}|P)?\d+|(?:sg)?[a-eA-E])\)?")


def guide_targets(names: Iterable[str], genes: Container[str]) -> dict[str, str]:
    """Map the names that look like guides to their apparent target, where it has two or more.

    A bare number, as in STAT1-2, may also be a dose or a time, and counts only if some such target is a gene.
    """
    named, numbered = {}, {}
    for name in (name for name in names if name not in genes):
        if match := next(filter(None, (pattern.fullmatch(name) for pattern in _GUIDE_NAMES)), None):
            named[name] = match[1]
        elif match := _NUMBERED.fullmatch(name):
            numbered[name] = match[1]
    sizes = Counter([*named.values(), *numbered.values()])
    if any(target in genes and sizes[target] > 1 for target in numbered.values()):
        named |= numbered
    return {name: target for name, target in named.items() if sizes[target] > 1}


def guides_message(targets: dict[str, str]) -> str:
    """Say that some labels look like guides, and what to do."""
    first = next(iter(targets.values()))
    siblings = listing([name for name, target in targets.items() if target == first], 3)
    return (
        f"The labels {siblings} look like guides of one target. Pass the column of targets as target_key=, so that "
        "its guides stay together or, if they are not guides, pass the column of labels as target_key= too."
    )


def read_targets(guides: Labels, values: pd.Series, where: str) -> dict[str, str]:
    """Map each guide to the target that `values` gives its cells. A guide without one is left out."""
    targets = encode(values, f"values of {where}", most=max(1, len(values)))
    both = (guides.codes >= 0) & (targets.codes >= 0)
    pairs = np.unique(guides.codes[both].astype(np.int64) * len(targets.names) + targets.codes[both])
    guide, target = np.divmod(pairs, max(1, len(targets.names)))
    if len(repeated := guide[1:][np.diff(guide) == 0]):
        raise ValueError(
            f"{where} gives {listing(guides.names[np.unique(repeated)])} more than one target. "
            "target_key must name a column that has the same target for all cells of a guide."
        )
    return dict(zip(guides.names[guide], targets.names[target], strict=True))
