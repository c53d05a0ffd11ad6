"""The shape of one row in the table of thresholds."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Rule:
    """A check and its threshold.

    Attributes
    ----------
    role
        `"required"`: decides, and its gate cannot pass without it. `"task"`: decides, and Gate 2 needs one
        of these to pass. `"decides"`: decides if it ran. `"vetoes"`: a clear failure decides, and a wide interval
        holds nothing back. `"informs"`: can raise a flag and no more.
        `"setting"`: a threshold that another check uses, with no row of its own in a verdict.
    question
        What the check asks, in a few words, such that "yes" is good.
    passes
        The side of the threshold on which the value should lie.
    why
        What is measured, and why the threshold lies where it does.
    flag
        The red flag that a failure raises.
    """

    name: str
    gate: int
    role: Literal["required", "task", "decides", "vetoes", "informs", "setting"]
    question: str
    why: str
    passes: Literal["above", "below"] = "above"
    threshold: float = math.nan
    flag: str | None = None
