"""Files that released versions wrote must keep opening. Never regenerate one: add another for a new format.

Beside each file lies the JSON report of every result in it, as the version that wrote the file gave it.
"""

import gzip
import json
from pathlib import Path

import anndata as ad
import pytest

import vae_eval as ve

HERE = Path(__file__).parent


@pytest.fixture(scope="module", params=["format_1"])
def released(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("released") / "results.h5ad"
    path.write_bytes(gzip.decompress((HERE / f"{request.param}.h5ad.gz").read_bytes()))
    return ad.read_h5ad(path), json.loads(gzip.decompress((HERE / f"{request.param}.json.gz").read_bytes()))


def test_every_result_opens_whole(released, tmp_path):
    adata, expected = released
    assert set(ve.get.results(adata).index) == set(expected)
    for key, content in expected.items():
        ve.report(adata, tmp_path / f"{key}.json", key=key)
        assert json.loads((tmp_path / f"{key}.json").read_text(encoding="utf-8")) == content


@pytest.mark.parametrize("plot", ["gates", "training", "mean_variance", "probe", "mixing", "shift", "align", "compare"])
def test_plots_draw_from_it(released, plot):
    drawn = getattr(ve.pl, plot)(released[0])
    assert any(ax.has_data() for ax in drawn.figure.axes)
