"""The plots that a stored result can give, as images inside the page."""

import base64
import io
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import matplotlib.pyplot as plt

from vae_eval import pl
from vae_eval.data.names import UnknownKeyError

_DPI = 160
_CSS_PIXELS_PER_INCH = 96
CAPTIONS = {
    "gates": "Each check, with its 95% interval, against its threshold",
    "compare": "The candidates side by side",
    "training": "Training curves",
    "mean_variance": "Generated against real cells, gene by gene",
    "probe": "Cell types as read from the latent, beside PCA",
    "mixing": "How well the batches mix",
    "perturbations": "Each held-out perturbation, beside the baselines",
    "shift": "Predicted against measured shifts",
    "interactions": "Doubles against the sum of their singles",
    "align": "How well the modalities align",
}


class Image(NamedTuple):
    """A drawn plot: a PNG as a data URL, and its width at life size in CSS pixels."""

    plot: str
    caption: str
    url: str
    width: int


def images(adata: Any, key: str) -> Iterator[Image]:
    """Draw every plot for which the result under `key` has what it takes."""
    for plot, caption in CAPTIONS.items():
        with plt.ioff(), plt.style.context("default"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables show such labels in the browser's fonts
            try:
                figure = getattr(pl, plot)(adata, key).figure
            except UnknownKeyError:
                continue
            buffer = io.BytesIO()
            try:
                figure.savefig(buffer, format="png", dpi=_DPI, metadata={"Software": None})
            finally:
                plt.close(figure)
        url = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        yield Image(plot, caption, url, round(figure.get_figwidth() * _CSS_PIXELS_PER_INCH))
