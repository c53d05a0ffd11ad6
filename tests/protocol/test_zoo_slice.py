"""Trained scVI models of known condition. The whole zoo is in benchmarks/zoo."""

import pytest
import torch

import vae_eval as ve
from benchmarks import real_data
from benchmarks.zoo import training
from benchmarks.zoo.__main__ import case_of
from benchmarks.zoo.recipes import DATASETS, RECIPES

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module", autouse=True)
def fresh_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "CACHE", tmp_path_factory.mktemp("zoo"))
        yield


@pytest.fixture(autouse=True)
def no_subnormals():
    """A collapsing model's weights decay into subnormal numbers, which make its training several times as slow."""
    torch.set_flush_denormal(True)
    yield
    torch.set_flush_denormal(False)


def verdict_on(dataset, recipe):
    dataset, recipe = (
        next(x for x in group if x.name == name) for group, name in ((DATASETS, dataset), (RECIPES, recipe))
    )
    case = case_of(dataset, recipe)
    return case.truth.fault, ve.tl.gates(case.adata, case.model, **case.options)


def test_a_sound_model_passes_where_batches_hide_the_types_from_pca():
    fault, verdict = verdict_on("simulated", "nb")
    assert (fault, verdict.status) == ("none", "pass")
    assert verdict.estimates["probe.macro_f1_gain"].low > 0.1


@pytest.mark.parametrize("recipe", ["one_epoch", "twisted", "split_afterwards"])
def test_faults_on_simulated_counts(recipe):
    fault, verdict = verdict_on("simulated", recipe)
    assert (verdict.status, verdict.flags["flag"][0]) == ("fail", fault)


@pytest.mark.skipif(not real_data.FOLDER.exists(), reason="the public data sets are absent")
@pytest.mark.parametrize(
    "recipe",
    ["collapsed", "short", *(pytest.param(name, marks=pytest.mark.slow) for name in ("nb", "few_cells", "no_batch"))],
)
def test_real_counts(recipe):
    fault, verdict = verdict_on("kang2018_ifnb", recipe)
    expected = ("pass", []) if fault == "none" else ("fail", [fault])
    assert (verdict.status, list(verdict.flags["flag"][:1])) == expected
