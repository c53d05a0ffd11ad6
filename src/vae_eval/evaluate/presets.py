"""How much work each preset spends."""

import sys
from dataclasses import dataclass

from vae_eval.data.names import unknown_key
from vae_eval.metrics.sampling import EXACT_BY_DEFAULT

_ALL = sys.maxsize


@dataclass(frozen=True)
class Preset:
    """Caps on the cells that each kind of check takes, and the effort spent on them."""

    name: str
    likelihood_cells: int
    importance_samples: int
    generated_cells: int
    embedding_cells: int
    neighbour_cells: int
    resamples: int


PRESETS = {
    preset.name: preset
    for preset in (
        Preset("smoke", 200, 10, 200, 1_000, 1_000, 200),
        Preset("default", 2_000, 100, 2_000, 30_000, EXACT_BY_DEFAULT, 2_000),
        Preset("full", _ALL, 1_000, 10_000, _ALL, _ALL, 2_000),
    )
}

# A tool that is called by itself embeds every cell.
DIRECT = Preset("direct", 2_000, 100, 2_000, _ALL, _ALL, 2_000)


def preset_named(name: str) -> Preset:
    """Look a preset up."""
    if name not in PRESETS:
        raise ValueError(str(unknown_key(name, "the presets", PRESETS)))
    return PRESETS[name]
