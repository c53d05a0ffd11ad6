import matplotlib
import pytest
from hypothesis import settings

import vae_eval as ve
from benchmarks import real_data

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


@pytest.fixture(autouse=True)
def close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")
