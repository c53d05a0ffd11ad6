import html
import json
import math
import re
import subprocess
import sys
from html.parser import HTMLParser

import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import vae_eval as ve
from vae_eval.report.figures import CAPTIONS, images
from vae_eval.report.ordering import worst_first
from vae_eval.results import Result, store
from vae_eval.results.screen import first_screen


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.texts = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


def strict_json(path):
    return json.loads(path.read_text(encoding="utf-8"), parse_constant=lambda word: pytest.fail(f"found {word}"))


def test_the_page_leads_with_the_verdict_and_holds_every_check_and_flag(judged, page):
    verdict, text = ve.get.result(judged), html.unescape(page.read_text(encoding="utf-8"))
    landmarks = [f"Verdict: {verdict.status.upper()}", first_screen(verdict).next_step]
    landmarks += [f'id="{name}"' for name in ("cells", "gates", "flags", "plots", "scores", "provenance")]
    places = [text.index(landmark) for landmark in landmarks]
    assert places == sorted(places)
    assert len(verdict.flags) > 0
    for sentence in (
        *verdict.checks["reason"],
        *verdict.flags["action"][1:],
        verdict.provenance["model"]["fingerprint"],
    ):
        assert sentence in text


def test_the_page_begins_with_the_words_of_the_printout(judged, page):
    screen = first_screen(ve.get.result(judged))
    header = html.unescape(re.sub("<[^>]*>", "", page.read_text(encoding="utf-8").split("header")[-2]))
    assert "".join(screen.text(whole=True).split()) in "".join(header.split())


def test_tables_open_on_their_worst_rows(judged, page):
    parts, text = ve.get.result(judged).parts, html.unescape(page.read_text(encoding="utf-8"))
    first_rows = dict(re.findall(r"worst first, by ([^<]*)</span>.*?<td>(.*?)</td>\s*<td class", text, re.S))
    assert parts["probe"].per_class.loc[first_rows["f1"], "f1"] == parts["probe"].per_class["f1"].min()
    genes = parts["intrinsic"].per_gene
    errors = genes.eval("abs(generated_mean - real_mean) / (generated_variance + real_variance) ** 0.5")
    assert first_rows["the error of the mean, in SDs"] == errors.idxmax()


def test_rows_that_decide_come_first_and_missing_scores_last():
    table = pd.DataFrame({"r2": [0.1, np.nan, 0.9, 0.5], "decides": [False, True, True, True]})
    assert list(worst_first("per_perturbation", table)[0].index) == [3, 2, 1, 0]


def test_labels_stay_text_and_nothing_is_loaded(page, labels):
    found = Page(page)
    assert {*labels, "<i>day 1", "<u>$0$"} <= set(found.texts)
    assert not found.tags & {"b", "i", "u", "em", "script", "iframe"}
    assert all(address.startswith(("data:", "#")) for address in found.addresses)


def test_every_plot_has_a_place_and_each_is_drawn_where_it_applies(judged):
    assert set(CAPTIONS) == set(ve.pl.__all__)
    mine = plt.figure()
    with plt.rc_context({"text.usetex": True}):  # a user's style must not reach the page
        drawn = [image.plot for image in images(judged, "<em>run")]
        assert plt.rcParams["text.usetex"]
    assert drawn == ["gates", *["latent"] * 3, *["misfit"] * 2, "training", "mean_variance", "probe", "mixing"]
    assert plt.get_fignums() == [mine.number]


def test_json_holds_the_verdict_and_whole_tables(judged, labels, tmp_path):
    ve.report(judged, tmp_path / "verdict.json")
    record, verdict = strict_json(tmp_path / "verdict.json"), ve.get.result(judged)
    assert (record["status"], record["next_step"]) == (verdict.status, verdict.next_step)
    assert [check["check"] for check in record["checks"]] == list(verdict.checks["check"])
    pd.testing.assert_series_equal(pd.Series(record["scores"], dtype=float), verdict.scores, check_names=False)
    confusion = verdict.parts["probe"].confusion
    entries = record["parts"]["probe"]["tables"]["confusion"]
    assert len(entries) == len(labels) ** 2
    assert all(confusion.loc[e[confusion.index.name], e[confusion.columns.name]] == e["value"] for e in entries)


@pytest.fixture
def odd():
    result = Result("odd", tables={"long": pd.DataFrame({"x": [math.inf, *np.arange(299.0)]})})
    result.record("ratio", math.nan, or_else="Nothing to divide by.")
    result.record("size", (1.0, 0.5, math.inf))
    result.better |= {"ratio": "higher", "size": "lower"}
    adata = anndata.AnnData()
    store.write(adata, result)
    return adata


def test_undefined_scores_are_null_with_their_reason(odd, tmp_path):
    ve.report(odd, tmp_path / "odd.json")
    record = strict_json(tmp_path / "odd.json")
    assert record["scores"] == {"ratio": None, "size": 1.0} and record["intervals"] == {"size": [0.5, None]}
    assert record["notes"]["ratio"] == "Nothing to divide by."
    assert len(record["tables"]["long"]) == 300 and "status" not in record


def test_a_cut_table_says_so(odd, tmp_path):
    ve.report(odd, tmp_path / "odd.html")
    assert "Cut to 250 of 300 rows" in (tmp_path / "odd.html").read_text(encoding="utf-8")


def test_a_verdict_is_preferred_to_a_later_result_and_survives_saving(judged, tmp_path):
    adata = judged.copy()
    ve.tl.probe(adata, use_rep="X")
    adata.write_h5ad(tmp_path / "saved.h5ad")
    ve.report(judged, tmp_path / "before.json")
    ve.report(anndata.read_h5ad(tmp_path / "saved.h5ad"), tmp_path / "after.json")
    assert strict_json(tmp_path / "after.json") == strict_json(tmp_path / "before.json")
    ve.report(adata, tmp_path / "after.json", key="probe")
    assert strict_json(tmp_path / "after.json")["tool"] == "probe"


def screened():
    adata = ve.datasets.simulate_screen(n_singles=8, n_doubles=12, n_genes=60, n_cells=30, n_controls=200)
    ve.pp.hold_out_perturbations(adata, perturbation_key="perturbation", scheme="doubles")
    ve.tl.perturb_response(adata, perturbation_key="perturbation", predictions=adata.varm["shifts"].T)
    return adata, ["gates", "perturbations", "shift", "interactions"]


def aligned():
    mdata = ve.datasets.simulate_multimodal(200)
    ve.tl.align(mdata, use_rep="X_latent")
    return mdata, ["align"]


def compared():
    adata = ve.datasets.simulate_counts(300, 40, n_types=3, n_batches=2)
    adata.obsm["noise"] = np.random.default_rng(0).normal(size=(300, 4))
    ve.tl.compare(adata, {"<b>": "noise", "$x$": "X"})
    return adata, ["compare"]


@pytest.mark.parametrize("make", [screened, aligned, compared])
def test_other_tools_report_with_their_own_plots(make, tmp_path):
    data, plots = make()
    ve.report(data, tmp_path / "page.html")
    ve.report(data, tmp_path / "record.json")
    found = Page(tmp_path / "page.html")
    assert [plot for plot, caption in CAPTIONS.items() if caption in found.texts] == plots
    assert "b" not in found.tags
    assert strict_json(tmp_path / "record.json")["scores"].keys() == set(ve.get.result(data).scores.index)


def test_bad_arguments_write_nothing(judged, tmp_path):
    for data, name, key, error, words in [
        (judged, "a.pdf", None, ValueError, ".html"),
        (judged, "absent/a.html", None, ValueError, "folder"),
        (judged, "a.html", "run", KeyError, "Did you mean"),
        (anndata.AnnData(), "a.html", None, KeyError, "no results"),
        (ve.get.result(judged), "a.html", None, TypeError, "AnnData"),
    ]:
        with pytest.raises(error, match=words):
            ve.report(data, tmp_path / name, key=key)
    assert not list(tmp_path.iterdir())


def test_importing_the_package_is_light_and_report_stays_a_function():
    code = (
        "import sys, vae_eval.cli, vae_eval as ve\n"
        "assert not {'anndata', 'matplotlib', 'numpy', 'pandas', 'torch'} & set(sys.modules)\n"
        "import vae_eval.report.writing\n"
        "assert callable(ve.report)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_comparison_leads_with_its_finding(tmp_path):
    adata = ve.datasets.simulate_counts(200, 40, n_types=2, n_batches=1)
    adata.obsm["noise"] = np.random.default_rng(0).normal(size=(adata.n_obs, 3))
    finding = ve.tl.compare(adata, {"<b>": "X", "noise": "noise"}).notes["summary"]
    ve.report(adata, tmp_path / "page.html")
    header = (tmp_path / "page.html").read_text(encoding="utf-8").partition("</header>")[0]
    assert finding in html.unescape(header) and "<b>" in finding and "<b>" not in header
