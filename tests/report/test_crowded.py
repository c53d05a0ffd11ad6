"""Plots, printouts and reports of more types, candidates and rows than fit."""

import json

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import vae_eval as ve
from vae_eval.results import Result, store


@pytest.fixture(scope="module")
def many_types():
    mdata = ve.datasets.simulate_multimodal(900, n_cell_types=50, noise=1.5)
    return mdata, ve.tl.align(mdata, use_rep="X_latent", label_key="cell_type", baseline=False)


def names(ticks):
    return [tick.get_text().split(" (")[0] for tick in ticks]


def test_the_worst_matched_types_are_drawn_and_named(many_types):
    mdata, result = many_types
    ax = ve.pl.align(mdata, kind="foscttm")
    worst = result.per_label["foscttm"].droplevel([0, 1]).nlargest(30)
    assert dict(zip(names(ax.get_yticklabels()), ax.collections[0].get_offsets()[:, 0], strict=True)) == dict(worst)
    assert "30 worst of 50" in ax.get_ylabel()


def test_a_cut_confusion_matrix_loses_no_cell(many_types):
    mdata, result = many_types
    ax = ve.pl.align(mdata, kind="confusion", modalities=("rna", "protein"))
    drawn = pd.DataFrame(ax.images[0].get_array(), names(ax.get_yticklabels()), names(ax.get_xticklabels()))
    counts = result.confusion.xs("rna", level="source").droplevel(0)
    shares = counts.div(counts.sum(axis=1), axis=0)
    assert drawn.shape == (30, 41)
    np.testing.assert_allclose(drawn.sum(axis=1), 1)
    np.testing.assert_allclose(drawn.iloc[:, :-1], shares.loc[drawn.index, drawn.columns[:-1]])
    recall = pd.Series(np.diag(shares[shares.index]), shares.index)
    assert recall[drawn.index].max() <= recall.drop(drawn.index).min()


def test_many_candidates_print_as_rows():
    index = pd.Index([f"candidate {i}" for i in range(20)], name="name")
    table = pd.DataFrame({"macro_f1": 0.5, "gap": 0.0, "standing": "worse", "nmi": 0.2}, index)
    lines = repr(Result("compare", tables={"table": table})).splitlines()
    assert max(map(len, lines)) <= 100 and sum("worse" in line for line in lines) == 20


def test_a_long_table_is_whole_in_json(tmp_path):
    values = np.random.default_rng(0).normal(size=45_000)
    values[[0, 20_000]] = np.nan, np.inf
    labels = np.array(['a, "b"', "100%s", None], object)[np.arange(len(values)) % 3]
    adata = ad.AnnData()
    store.write(adata, Result("x", tables={"t": pd.DataFrame({"label": labels, "value": values, "up": values > 0})}))
    ve.report(adata, tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["tables"]["t"] == [
        {"label": label, "value": value if np.isfinite(value) else None, "up": value > 0}
        for label, value in zip(labels, values, strict=True)
    ]
