"""What the tools return."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pandas as pd

from vae_eval.results import display
from vae_eval.results.scores import Direction, Score
from vae_eval.results.screen import Details, first_screen

Status = Literal["pass", "tie", "fail", "inconclusive", "skipped"]


class Estimate(NamedTuple):
    """A value and its 95% interval, which is NaN where there is none."""

    value: float
    low: float = math.nan
    high: float = math.nan


@dataclass(repr=False, eq=False)
class Result:
    """Scores, with their intervals, their detail tables and a record of how they were made.

    Attributes
    ----------
    tool
        The name of the tool that made it.
    params
        The arguments as they were resolved.
    notes
        The reason for each NaN under the score's name, and remarks under other names.
    tables
        Detail tables. Each is also an attribute, as in `result.per_class`.
    provenance
        Seed, sample sizes, fingerprints of the model and the data, and package versions.
    parts
        The results that this one is based on, by name.
    """

    tool: str
    params: dict[str, Any] = field(default_factory=dict)
    estimates: dict[str, Estimate] = field(default_factory=dict)
    better: dict[str, Direction] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    parts: dict[str, Result] = field(default_factory=dict)

    @property
    def scores(self) -> pd.Series:
        """Every score by name."""
        return self.intervals["value"].rename(self.tool)

    @property
    def intervals(self) -> pd.DataFrame:
        """Every score by name, with the ends of its 95% interval."""
        return pd.DataFrame(list(self.estimates.values()), list(self.estimates), Estimate._fields, dtype=float)

    def record(self, name: str, score: Estimate | float, *, or_else: str = "") -> None:
        """Add a score. A value that is not finite becomes NaN, and needs its reason in `or_else`."""
        estimate = Estimate(*map(float, score if isinstance(score, tuple) else (score,)))
        if math.isfinite(estimate.value):
            self.estimates[name] = estimate
        else:
            self.undefined([name], or_else or "The computation gave no finite value on these data.")

    def show(self, scores: Mapping[str, Score]) -> None:
        """Choose which of the recorded scores are printed.

        References are printed beside a score when named `pca_<score>` and so on (`display.REFERENCES`).
        """
        self.better |= {name: score.better for name, score in scores.items() if name in self.estimates}

    def undefined(self, names: Iterable[str], reason: str) -> None:
        """Set these scores to NaN, and record why."""
        for name in names:
            self.estimates[name] = Estimate(math.nan)
            self.notes[name] = reason

    def __getattr__(self, name: str) -> pd.DataFrame:
        tables = self.__dict__.get("tables", {})
        if name in tables:
            return tables[name]
        raise AttributeError(f"This result has no {name!r}. Its tables are: {', '.join(tables) or 'none'}.")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.tables]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Result):
            return NotImplemented
        plain = ("tool", "params", "better", "notes", "provenance", "parts")
        return (
            all(getattr(self, name) == getattr(other, name) for name in plain)
            and self.intervals.equals(other.intervals)
            and self.tables.keys() == other.tables.keys()
            and all(table.equals(other.tables[name]) for name, table in self.tables.items())
        )

    def __repr__(self) -> str:
        return display.as_text(display.scores_page(self))

    def _repr_html_(self) -> str:
        return display.as_html(display.scores_page(self))


class Verdict(Result):
    """A result that also says whether to trust the model.

    Attributes
    ----------
    checks
        One row per check: `gate`, `check`, `status`, `decides`, `value`, `reference`, `threshold` and `reason`,
        with the interval (`low`, `high`), the side of the threshold that `passes`, and the `question` asked.
    flags
        One row per red flag, the likeliest root cause first: `flag`, `evidence`, `cause` and `action`.
    advice
        Where there is `code`, each setting that it advises on: what it `was`, if known, and what is `advised`.
    gates
        The `status` of each `gate`, with its `question`.
    uses
        From `tl.gates`, one row per use of the model: its `status` (`fit`, `limited`, `unfit` or `untested`), whether
        the model is `better` than the simple `baseline`, the `same` or `worse`, and the `reason`.
    """

    @property
    def status(self) -> Status:
        """`"pass"`, `"tie"` (sound, but no better than the baseline), `"fail"` or `"inconclusive"`."""
        return self.tables["outcome"]["status"].item()

    @property
    def summary(self) -> str:
        """The verdict in a sentence."""
        return self.tables["outcome"]["summary"].item()

    @property
    def next_step(self) -> str:
        """What to do now."""
        return self.tables["outcome"]["next_step"].item()

    @property
    def code(self) -> str:
        """The Python lines that end `next_step` where it is to train again, and otherwise an empty string."""
        return self.tables["outcome"].iloc[0].get("code", "")

    def details(self) -> Details:
        """Return the whole verdict, with every check and note, to print or to show in a notebook."""
        return Details(first_screen(self), display.details_page(self))

    def __repr__(self) -> str:
        return first_screen(self).text()

    def _repr_html_(self) -> str:
        return first_screen(self).html()
