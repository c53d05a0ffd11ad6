"""`pl.gates`."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from vae_eval import get
from vae_eval.pl import _style
from vae_eval.results import Verdict, display

_LOOKS = {
    "pass": ("o", _style.GOOD),
    "FAIL": ("X", _style.BAD),
    "warning": ("^", _style.BASELINE),
    "unclear": ("D", _style.REFERENCE),
    "skipped": ("", "#999999"),
}
_LABELS_AT, _VALUES_AT = -3.95, 1.15


def gates(adata: Any, key: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw each check, with its interval, against its threshold.

    Every row has its own scale, turned so that the passing side is on the right. Shapes and words repeat what
    the colours say.

    Parameters
    ----------
    adata
        The data on which :func:`vae_eval.tl.gates` or :func:`vae_eval.tl.perturb_response` was run.
    key
        The stored verdict. By default the latest.
    ax
        The axes to draw in.

    Examples
    --------
    >>> ve.pl.gates(adata).figure.savefig("verdict.pdf")
    """
    verdict = get.find(adata, key, lambda result: isinstance(result, Verdict), "ve.tl.gates")
    assert isinstance(verdict, Verdict)
    ax = _style.panel(ax, (9.5, 1.1 + 0.235 * (len(verdict.checks) + 1.5 * len(verdict.gates))))
    row = 0.0
    for gate in verdict.gates.itertuples():
        heading = f"Gate {gate.gate}. {gate.question}  {gate.status.upper()}"
        ax.text(_LABELS_AT - 0.05, row, heading, va="center", fontweight="bold", fontsize=10)
        checks = verdict.checks[verdict.checks["gate"] == gate.gate]
        ax.fill_betweenx([row + 0.5, row + len(checks) + 0.5], -1.05, 0, color="#EEEEEE", linewidth=0, zorder=0)
        ax.plot([0, 0], [row + 0.5, row + len(checks) + 0.5], color="black", linewidth=0.8, zorder=1)
        for place, check in enumerate(checks.itertuples(), 1):
            _draw_check(ax, row + place, check)
        row += len(checks) + 1.5
    flags = f"   Red flags: {', '.join(verdict.flags['flag'])}" if len(verdict.flags) else ""
    ax.set_title(f"Verdict: {verdict.status.upper()}{flags}", loc="left", fontweight="bold", wrap=True)
    ax.set(xlim=(_LABELS_AT - 0.05, 3.1), ylim=(row - 0.9, -0.8), yticks=[])
    ax.set_xticks([-0.75, 0, 0.75], ["fails", "threshold", "passes"], fontsize=9)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return ax


def _draw_check(ax: Axes, row: float, check: Any) -> None:
    word = display.mark(check.status, check.decides)
    marker, colour = _LOOKS[word]
    ink = colour if word == "skipped" else "black"
    ax.text(_LABELS_AT + 0.55, row, _style.literal(check.question), va="center", fontsize=9, color=ink)
    ax.text(_LABELS_AT, row, word, va="center", fontsize=9, color=ink, fontweight="bold" if word == "FAIL" else None)
    if np.isnan(check.value):
        return
    caption = display.number(check.value)
    if not np.isnan(check.threshold):
        distances = np.array([check.value, check.low, check.high, check.reference]) - check.threshold
        reach = max(np.nanmax(np.abs(np.where(np.isinf(distances), np.nan, distances))), abs(check.threshold)) or 1
        value, low, high, _ = np.clip(distances / reach, -1.1, 1.1) * (0.92 if check.passes == "above" else -0.92)
        ax.plot([low, high], [row, row], color="black", linewidth=1.2, marker="|", markersize=6)
        ax.plot(value, row, marker=marker, color=colour, markersize=6.5, markeredgecolor="black", markeredgewidth=0.5)
        caption += f"  (needs {'≥' if check.passes == 'above' else '≤'} {check.threshold:.3g})"
    ax.text(_VALUES_AT, row, caption, va="center", fontsize=9)
