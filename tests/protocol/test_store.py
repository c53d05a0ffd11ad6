import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest

import vae_eval as ve
from vae_eval.results import Result, store

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("kind", ["h5ad", "zarr", "h5mu"])
def test_a_verdict_survives_saving(judged, tmp_path, kind):
    data, path = judged.adata.copy(), tmp_path / f"saved.{kind}"
    if kind == "h5mu":
        data = mudata.MuData({"rna": data}, uns=data.uns)
    getattr(data, f"write_{kind}")(path)
    found = ve.get.result({"h5ad": ad.read_h5ad, "zarr": ad.read_zarr, "h5mu": mudata.read_h5mu}[kind](path), "gates")
    assert found == judged.verdict
    assert repr(found) == repr(judged.verdict)
    assert set(found.parts["probe"].confusion.columns) == {"CD4/CD8", "<b>", "$x^$", "γδ T"}


def test_awkward_tables_survive(tmp_path):
    tables = {
        "gaps": pd.DataFrame({"text": ["a", None, "None"], "mixed": [1, "b", 2.5], "n": pd.array([1, None, 3])}),
        "empty": pd.DataFrame(columns=["flag", "action"]),
        "nested": pd.DataFrame({"x": [1.0, 2.0], "a": ["u", "v"], "b": [1, 2]}).set_index(["a", "b"]),
    }
    adata = ad.AnnData(np.zeros((1, 1)))
    kept = store.write(adata, Result("test", {"pairs": [("a", np.int64(1))]}, tables=tables))
    adata.write_h5ad(tmp_path / "saved.h5ad")
    assert ve.get.result(ad.read_h5ad(tmp_path / "saved.h5ad")) == kept
    assert kept.gaps["text"].isna().tolist() == [False, True, False]
    assert kept.nested.loc[("v", 2), "x"] == 2
    assert kept.params == {"pairs": [["a", 1]]}


def test_results_do_not_mix_and_the_latest_is_the_default(judged, model):
    adata = judged.adata.copy()
    second = ve.tl.gates(adata, model, preset="smoke", key_added="another")
    assert ve.get.result(adata) == second != judged.verdict
    assert ve.get.result(adata, "gates") == judged.verdict
    assert ve.get.results(adata)["status"].to_dict() == {"another": "inconclusive", "gates": "pass"}
    with pytest.raises(KeyError, match="Did you mean 'gates'"):
        ve.get.result(adata, "gate")


def test_a_view_leaves_its_parent_alone(judged, model):
    ve.tl.intrinsic(judged.adata[:600], model)
    assert list(judged.adata.uns["vae_eval"]) == ["gates"]


def test_editing_a_result_leaves_the_store_alone(judged):
    ve.get.result(judged.adata).checks.loc[0, ["status", "value"]] = ["fail", 7.0]
    assert ve.get.result(judged.adata) == judged.verdict


def test_labels_stay_text_in_a_notebook(judged):
    found = ve.get.result(judged.adata)
    found.notes["label"] = "<b>"
    assert "<b>" not in found.details()._repr_html_()
    assert "&lt;b&gt;" in found.details()._repr_html_()


def test_a_newer_format_asks_for_an_upgrade(judged):
    adata = judged.adata.copy()
    adata.uns["vae_eval"]["gates"]["format"] = store.FORMAT + 1
    with pytest.raises(ValueError, match="Upgrade"):
        ve.get.result(adata)


@pytest.mark.parametrize("merge", ["same", "unique", "first", "only"])
def test_concatenated_data_keep_the_results_that_are_whole(merge):
    def result(tool, value, table="per_label"):
        made = Result(tool, tables={table: pd.DataFrame({"n": [value]})})
        made.record("score", 1.0 if tool == "cluster" else value)
        return made

    first, second = (ad.AnnData(obs=pd.DataFrame(index=[name])) for name in "ab")
    for adata, value, table in ((first, 1.0, "per_label"), (second, 2.0, "per_batch")):
        nested = result("gates", 1.0)
        nested.parts["probe"] = result("probe", value)
        for made in (result("scib", 1.0), result("probe", value, table), result("cluster", value), nested):
            store.write(adata, made)
    store.write(first, result("mixing", 1.0))
    both = ad.concat([first, second], uns_merge=merge)
    kept = {"same": ["scib"], "unique": ["mixing", "scib"], "only": ["mixing"]}.get(merge, ve.get.results(first).index)
    assert list(ve.get.results(both).index) == list(kept)
    assert all(ve.get.result(both, key) == ve.get.result(first, key) for key in kept)
    if merge != "first":
        with pytest.raises(ValueError, match="anndata.concat"):
            ve.get.result(both, "probe")
    assert store.write(both, result("probe", 3.0)) == ve.get.result(both)
