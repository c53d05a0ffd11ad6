"""The plots of a stored result, as images inside the page."""

import base64
import io
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import matplotlib.pyplot as plt

from vae_eval import pl
from vae_eval._on_disk import Data
from vae_eval.data.names import UnknownKeyError

_DPI = 160
_CSS_PIXELS_PER_INCH = 96
CAPTIONS = {
    "gates": "Each check, with its 95% interval, against its threshold",
    "compare": "The candidates side by side",
    "scib": "The scIB scores",
    "latent": "The cells",
    "misfit": "What the model explains worst",
    "training": "Training curves",
    "mean_variance": "Generated against real cells, gene by gene",
    "probe": "Cell types predicted from the latent and from PCA",
    "mixing": "How well the batches mix",
    "perturbations": "Each held-out perturbation, beside the baselines",
    "shift": "Predicted against measured shifts",
    "interactions": "Double perturbations against the sum of their singles",
    "mapping": "The query on its reference",
    "align": "How well the modalities align",
}
# The plots that are drawn several times, or panel by panel: each view's caption and arguments.
_VIEWS: dict[str, dict[str, dict[str, str]]] = {
    "latent": {f"The latent by {color}": {"color": color} for color in ("label", "batch", "misfit")},
    "misfit": {f"The {view} that the model explains worst": {"view": view} for view in ("labels", "batches", "genes")},
    "shift": {CAPTIONS["shift"]: {}, "Control, real and predicted cells": {"view": "cells"}},
}


class Image(NamedTuple):
    """A drawn plot: a PNG as a data URL, and its width in CSS pixels."""

    plot: str
    caption: str
    url: str
    width: int


def images(adata: Data, key: str) -> Iterator[Image]:
    """Draw every plot that the result under `key` has the tables for."""
    views = [(plot, *view) for plot, caption in CAPTIONS.items() for view in _VIEWS.get(plot, {caption: {}}).items()]
    for plot, caption, options in views:
        with plt.ioff(), plt.style.context("default"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables show such labels in the browser's fonts
            try:
                figure = getattr(pl, plot)(adata, key, **options).figure
            except UnknownKeyError:
                continue
            buffer = io.BytesIO()
            try:
                figure.savefig(buffer, format="png", dpi=_DPI, metadata={"Software": None})
            finally:
                plt.close(figure)
        url = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        yield Image(plot, caption, url, round(figure.get_figwidth() * _CSS_PIXELS_PER_INCH))
