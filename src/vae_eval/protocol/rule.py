"""The shape of one row in the table of thresholds."""

import math
from dataclasses import dataclass
from typing import Literal

Use = Literal[
    "embedding",
    "integration",
    "denoising",
    "differential_expression",
    "generation",
    "mapping",
    "perturbation",
    "alignment",
]


@dataclass(frozen=True)
class Rule:
    """A check and its threshold.

    Attributes
    ----------
    role
        `"required"`: decides, and its gate cannot pass without it. `"task"`: decides; Gate 2 needs one of these,
        and passes if any is won. `"asked"`: a task that the gate cannot do better than. `"earns"`: its pass turns a
        tie into a pass. `"decides"`: decides if it ran. `"vetoes"`: a clear failure decides, and a wide interval holds
        nothing back. `"informs"`: can raise a flag or limit a use, and no more.
        `"setting"`: a threshold that another check uses, with no row of its own in a verdict.
    question
        What the check asks, in a few words, such that "yes" is good.
    passes
        The side of the threshold on which the value should lie.
    why
        What is measured, and why the threshold lies where it does.
    flag
        The red flag that a failure raises.
    use
        The one use of the model that it concerns, or `None` for the model as a whole.
    """

    name: str
    gate: int
    role: Literal["required", "task", "asked", "earns", "decides", "vetoes", "informs", "setting"]
    question: str
    why: str
    passes: Literal["above", "below"] = "above"
    threshold: float = math.nan
    flag: str | None = None
    use: Use | None = None
