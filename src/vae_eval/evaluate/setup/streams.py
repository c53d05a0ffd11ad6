"""The independent random streams of a call."""

from dataclasses import dataclass
from enum import IntEnum, unique

import numpy as np

from vae_eval.data.names import random_order


@unique
class Stream(IntEnum):
    """Each number seeds one stream, with the call's seed. They are arbitrary, but changing one changes results."""

    EMBEDDED_CELLS = 0xDFCE6136
    TRIAL_CELLS = 0xE3184D80
    TRIAL = 0x74A25E3F
    HELD_OUT_CELLS = 0xE117D18C
    TRAINING_CELLS = 0x406FFEA1
    ENCODED_CELLS = 0x4623106F
    VERIFICATION = 1
    SKETCH = 2
    POPULATIONS = 3
    OVERLAPPING_LABELS = 4
    LATENT_USE = 0x67B37705
    TRAINING_LIKELIHOOD = 0xDE667461
    HELD_OUT_LIKELIHOOD = 0xD01B7D5A
    DISPERSION = 0xA8395477
    TRAINING_DISPERSION = 0x57A2E7BE
    DISPERSION_BOOTSTRAP = 0xBB9AFDE7
    COMPARED_CELLS = 0xD396988C
    REFERENCE_CELLS = 0x791414DC
    REAL_AGAINST_REAL = 0xBE45D62E
    SHUFFLED_GENES = 0x25187C4F
    GENERATED_1 = 0x6D7A22BB
    GENERATED_2 = 0x1A7D122D
    GENERATED_3 = 0x83744397
    GENERATED_4 = 0xF4737301
    RECONSTRUCTED = 0xFA172268
    CLUSTERING = 0x35C46D77
    SHUFFLED_BATCHES = 0x68EC1781
    SCIB = 0x05DC758D
    ALIGNED_CELLS = 0x0EF77688
    PANEL_CELLS = 0x5B1D7A43
    CCA_CELLS = 0xD6675881
    PREDICTED_CELLS = 0x2DBDEA54
    TYPE_MEANS = 0x2467BC8B
    PREDICTION_FOLDS = 0x01152F00
    SCREEN_CELLS = 0xA334379E
    SCREEN_PCA = 0x3D7A60B1
    DECODED_CELLS = 0x5B1C97E3
    DECODING = 0xA6E5AD2B
    PERMUTATION_TEST = 0xAF8D67D0
    CONDITION_BOOTSTRAP = 0xF46609A9
    SMOOTHED_CELLS = 5
    THINNING = 6
    DENOISING = 7
    DIFFERENTIAL_CELLS = 8
    DIFFERENTIAL_GROUPS = 9
    DIFFERENTIAL_DECODING = 10
    DIFFERENTIAL_RESAMPLING = 11
    CRITICISM = 12
    MAPPED_CELLS = 0x4D415001
    NOVEL_POPULATIONS = 0x4D415002
    PADDED_GENES = 0x4D415003
    MISFIT_REFERENCE = 0x4D15F170
    MISFIT_GENES = 0x4D15F171


@dataclass(frozen=True)
class Streams:
    """The random streams of one seed."""

    seed: int

    def rng(self, stream: Stream) -> np.random.Generator:
        """Return a new generator that depends on the seed and the stream alone, not on what ran before."""
        return np.random.default_rng([self.seed, stream.value])

    def shuffled(
        self, rows: np.ndarray, name_hashes: np.ndarray, stream: Stream, size: int | None = None
    ) -> np.ndarray:
        """Put rows in a random order that follows the cells' names and not their positions, and keep `size`."""
        return rows[random_order(name_hashes[rows], self.rng(stream), size)]
