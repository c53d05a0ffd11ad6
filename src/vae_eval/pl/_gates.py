"""`pl.gates`."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from vae_eval import get
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.pl import _style
from vae_eval.results import Verdict, display

_MARKERS = {
    "pass": ("o", _style.GOOD),
    "tie": ("s", _style.MODEL),
    "fail": ("X", _style.BAD),
    "inconclusive": ("D", _style.REFERENCE),
    "skipped": ("", "#999999"),
}
_LABELS_AT = -4.4
_VALUES_AT = 1.15


@shared_params
def gates(adata: Data, key: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw each check of a verdict, with its interval, against its threshold.

    Each row is scaled separately, with the passing side on the right. Markers and labels repeat the colours.
    A tie has no failing side: its threshold is that for beating the baseline.

    Parameters
    ----------
    {stored}
    ax
        The axes to draw in.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> verdict = ve.tl.gates(adata, model, preset="smoke")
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
        can_fail = np.append(checks["status"] != "tie", False)
        edges = row + 0.5 + np.arange(len(can_fail))
        ax.fill_betweenx(edges, -1.05 * can_fail, 0, step="post", color="#EEEEEE", linewidth=0, zorder=0)
        ax.plot([0, 0], [row + 0.5, row + len(checks) + 0.5], color="black", linewidth=0.8, zorder=1)
        for offset, check in enumerate(checks.itertuples(), 1):
            _draw_check(ax, row + offset, check)
        row += len(checks) + 1.5
    flags = f"   Red flags: {', '.join(verdict.flags['flag'])}" if len(verdict.flags) else ""
    ax.set_title(f"Verdict: {verdict.status.upper()}{flags}", loc="left", fontweight="bold", wrap=True)
    ax.set(xlim=(_LABELS_AT - 0.05, 3.1), ylim=(row - 0.9, -0.8), yticks=[])
    ax.set_xticks([-0.75, 0, 0.75], ["fails", "threshold", "passes"], fontsize=9)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return ax


def _draw_check(ax: Axes, row: float, check: Any) -> None:
    failed = check.status == "fail"
    marker, colour = ("^", _style.BASELINE) if failed and not check.decides else _MARKERS[check.status]
    ink = colour if check.status == "skipped" else "black"
    weight = "bold" if failed and check.decides else None
    ax.text(_LABELS_AT + 0.8, row, _style.literal(check.question), va="center", fontsize=9, color=ink)
    ax.text(
        _LABELS_AT, row, display.mark(check.status, check.decides), va="center", fontsize=9, color=ink, weight=weight
    )
    if np.isnan(check.value):
        return
    if not np.isnan(check.threshold):
        distances = np.array([check.value, check.low, check.high, check.reference]) - check.threshold
        scale = max(np.nanmax(np.abs(np.where(np.isinf(distances), np.nan, distances))), abs(check.threshold)) or 1
        value, low, high, _ = np.clip(distances / scale, -1.1, 1.1) * (0.92 if check.passes == "above" else -0.92)
        ax.plot([low, high], [row, row], color="black", linewidth=1.2, marker="|", markersize=6)
        ax.plot(value, row, marker=marker, color=colour, markersize=6.5, markeredgecolor="black", markeredgewidth=0.5)
    ax.text(_VALUES_AT, row, display.criterion(check) or display.number(check.value), va="center", fontsize=9)
