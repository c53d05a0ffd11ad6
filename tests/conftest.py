import dataclasses
import itertools
import sys

import matplotlib
import numpy as np
import pytest
from hypothesis import settings

import vae_eval as ve
from benchmarks import real_data
from vae_eval.evaluate.setup.arguments import resolve

matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
ve.settings.progress = False


@pytest.fixture(scope="session")
def real():
    """Read a public data set by name, or skip the test where the data are absent."""
    if not real_data.FOLDER.exists():
        pytest.skip("the public data sets are absent")
    return real_data.read


@pytest.fixture
def caps(monkeypatch):
    """Lower some of the caps on the cells that a single tool takes."""
    defaults = resolve.__kwdefaults__
    return lambda **lowered: monkeypatch.setitem(defaults, "preset", dataclasses.replace(defaults["preset"], **lowered))


class FreshSeeds:
    """scvi-tools' settings, but where it has no seed, each split gets the next of a fixed series."""

    def __init__(self, settings):
        self.settings, self.seeds = settings, itertools.count()

    def __getattr__(self, name):
        value = getattr(self.settings, name)
        return next(self.seeds) if name == "seed" and value is None else value


@pytest.fixture(autouse=True)
def repeatable_training(monkeypatch):
    np.random.seed(0)
    if "scvi" in sys.modules:
        sys.modules["torch"].manual_seed(0)
        monkeypatch.setattr("scvi.dataloaders._data_splitting.settings", FreshSeeds(sys.modules["scvi"].settings))


@pytest.fixture(autouse=True)
def close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")
