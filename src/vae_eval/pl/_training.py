"""`pl.training`."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vae_eval import get
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.pl import _style

_TITLES = {"loss": "Loss", "reconstruction": "Reconstruction error", "kl": "KL divergence", "kl_weight": "KL weight"}


@shared_params
def training(adata: Data, key: str | None = None) -> Figure:
    """Draw the model's training curves, with the validation curves where they were recorded.

    It needs a result of :func:`vae_eval.tl.intrinsic` or :func:`vae_eval.tl.gates`.

    Parameters
    ----------
    {stored}

    Returns
    -------
    The figure.

    Examples
    --------
    >>> result = ve.tl.intrinsic(adata, model)
    >>> ve.pl.training(adata).savefig("training.pdf")
    """
    made_by = "ve.tl.gates on a model with a training history"
    result = get.find(adata, key, lambda result: "history" in result.tables, made_by)
    history = result.history
    wrapped = (result.provenance.get("model") or {}).get("class", "wrapped").startswith("wrapped")
    curves = [name for name in _TITLES if name in history or f"validation_{name}" in history]
    figure, axes = _style.panels(1, len(curves), (2.9 * len(curves), 2.8))
    for ax, name in zip(axes, curves, strict=True):
        for column, label, colour, linestyle in (
            (name, "training", _style.MODEL, "-"),
            (f"validation_{name}", "validation", _style.BASELINE, "--"),
        ):
            if column in history:
                curve = history[column].dropna()
                marker = "o" if len(curve) < 10 else ""
                ax.plot(curve.index + 1, curve, linestyle, color=colour, label=label, marker=marker)
        ax.set(title=_TITLES[name], xlabel="Epoch")
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        if name == "kl_weight":  # up to 1, so that an unfinished warm-up looks unfinished
            ax.set_ylim(0, 1.05 * max(1, history[name].max()))
        else:
            ax.set_ylabel("As logged in training" if wrapped else "Nats per cell")
            ax.set_ylim(bottom=0 if name == "kl" else None)
    axes[0].legend(frameon=False)
    return figure
