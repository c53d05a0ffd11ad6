import anndata as ad
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

import vae_eval as ve
from vae_eval.metrics.perturbation import summing
from vae_eval.metrics.stats import sampling
from vae_eval.models.inputs import Inputs

N_CELLS = 60_000


@pytest.fixture(scope="module")
def atlas():
    rows = np.arange(N_CELLS)
    obs = pd.DataFrame({"cell_type": rows % 3, "batch": rows % 2, "fine": rows % 1_001}, rows.astype(str))
    obs["cell_type"], obs["barcode"] = "type " + obs["cell_type"].astype(str), obs.index
    return ad.AnnData(sparse.csr_array(np.ones((N_CELLS, 4), np.float32)), obs)


@pytest.fixture
def model(atlas, monkeypatch):
    """A model that fails the test as soon as a tool starts on the counts."""
    monkeypatch.setattr(Inputs, "check", lambda *_: pytest.fail("the counts were read before the refusal"))
    normal = torch.distributions.Normal
    return ve.models.wrap(lambda x, _: normal(x, 1), lambda z, *_: normal(z, 1), var_names=atlas.var_names)


@pytest.mark.parametrize(
    ("tool", "argument"),
    [
        *((tool, "label_key") for tool in ("gates", "intrinsic", "probe", "cluster", "mixing", "scib", "compare")),
        *((tool, "batch_key") for tool in ("gates", "mixing", "scib", "compare")),
        *((tool, "split_key") for tool in ("gates", "intrinsic", "probe")),
        *((tool, "perturbation_key") for tool in ("gates", "perturb_response")),
        ("probe", "group_key"),
    ],
)
def test_barcodes_are_refused_before_the_counts_are_read(atlas, model, tool, argument):
    with pytest.raises(ValueError, match=r"barcode.*60,000 distinct values"):
        getattr(ve.tl, tool)(atlas, {"one": model} if tool == "compare" else model, **{argument: "barcode"})


@pytest.mark.parametrize("tool", ["gates", "probe", "cluster"])
def test_too_many_classes_are_refused_before_the_counts_are_read(atlas, model, tool):
    with pytest.raises(ValueError, match="1,001 classes, over the limit"):
        getattr(ve.tl, tool)(atlas, model, label_key="fine")


@pytest.mark.parametrize(
    ("tool", "options"),
    [("gates", {"preset": "full"}), ("mixing", {"sample_size": "all"}), ("scib", {"sample_size": "all"})],
)
def test_exact_work_on_too_many_cells_is_refused_before_the_counts_are_read(atlas, model, tool, options, monkeypatch):
    monkeypatch.setattr(sampling, "EXACT_AT_MOST", N_CELLS - 1)
    with pytest.raises(ValueError, match="limit for all-pairs work"):
        getattr(ve.tl, tool)(atlas, model, **options)


@pytest.mark.parametrize("tool", ["gates", "perturb_response"])
def test_too_large_a_screen_is_refused_before_the_counts_are_read(atlas, model, tool, monkeypatch):
    monkeypatch.setattr(summing, "MOST_VALUES", 3_999)
    with pytest.raises(ValueError, match="1,000 conditions × 4 genes are over the limit"):
        getattr(ve.tl, tool)(atlas, model, perturbation_key="fine", control="0")


def test_the_full_preset_is_limited_by_the_pairs_that_are_held_out(monkeypatch):
    monkeypatch.setattr(sampling, "EXACT_AT_MOST", 150)
    monkeypatch.setattr(sampling, "_SCORED", 100)
    mdata, normal = ve.datasets.simulate_multimodal(200), torch.distributions.Normal
    sizes = {name: mod.n_vars for name, mod in mdata.mod.items()}
    broken = ve.models.wrap(
        dict.fromkeys(sizes, lambda x, _: normal(x[:, :2] / 0, 1, validate_args=False)),
        {name: lambda z, *_, n=n: normal(z[:, :1].expand(-1, n), 1, validate_args=False) for name, n in sizes.items()},
        var_names={name: mod.var_names for name, mod in mdata.mod.items()},
    )
    with pytest.raises(ValueError, match="limit for all-pairs work"):
        ve.tl.gates(mdata, broken, preset="full")
    ve.pp.split(mdata, test_size=0.3)
    assert ve.tl.gates(mdata, broken, preset="full").checks.set_index("check").loc["model_runs", "status"] == "fail"
