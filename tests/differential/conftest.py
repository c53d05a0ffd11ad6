import pytest

from benchmarks.differential import simulate


@pytest.fixture(scope="session")
def screen():
    """Counts with known fold changes, and decoders of them."""
    return simulate(1600, 400, depth=600)


@pytest.fixture(autouse=True)
def fewer_draws(caps):
    caps(differential_draws=2000, differential_pairs=2000, criticised_cells=600)
