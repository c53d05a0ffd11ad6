"""`pl.training`."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vae_eval import get
from vae_eval.pl import _style

_TITLES = {"loss": "Loss", "reconstruction": "Reconstruction error", "kl": "KL divergence", "kl_weight": "KL weight"}


def training(adata: Any, key: str | None = None) -> Figure:
    """Draw the model's training curves, with the validation curves where they were recorded.

    Parameters
    ----------
    adata
        The data on which :func:`vae_eval.tl.gates` or :func:`vae_eval.tl.intrinsic` was run.
    key
        The stored result. By default the latest with a history.

    Examples
    --------
    >>> ve.pl.training(adata).savefig("training.pdf")
    """
    made_by = "ve.tl.gates on a model with a training history"
    history = get.find(adata, key, lambda result: "history" in result.tables, made_by).history
    curves = [name for name in _TITLES if name in history or f"validation_{name}" in history]
    figure, axes = _style.panels(1, len(curves), (2.9 * len(curves), 2.8))
    for ax, name in zip(axes, curves, strict=True):
        for column, label, colour, dashes in (
            (name, "training", _style.MODEL, "-"),
            (f"validation_{name}", "validation", _style.BASELINE, "--"),
        ):
            if column in history:
                curve = history[column].dropna()
                ax.plot(
                    curve.index + 1, curve, dashes, color=colour, label=label, marker="o" if len(curve) < 10 else ""
                )
        ax.set(title=_TITLES[name], xlabel="Epoch")
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        if name.startswith("kl"):
            ax.set_ylim(bottom=0)
    axes[0].legend(frameon=False)
    return figure
