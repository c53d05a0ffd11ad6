import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pytest
from sklearn.decomposition import PCA

import vae_eval as ve
from vae_eval.evaluate.comparison.candidates import Candidate
from vae_eval.evaluate.comparison.choice import Choice, check_structure
from vae_eval.evaluate.comparison.ranking import Ranking
from vae_eval.evaluate.comparison.runs import Run
from vae_eval.evaluate.integration import scib as evaluation
from vae_eval.results import Estimate
from vae_eval.results.scores import SCIB


def standings(**rows):
    """Choose among single runs that have these macro-F1s, mixing shares and, if given, likelihoods."""
    scores, candidates = ("macro_f1", "within_label_mixing", "iwae"), []
    for name, values in rows.items():
        run = Run(name)
        for score, value in zip(scores, values, strict=False):
            run.result.record(score, Estimate(value, value - 0.005, value + 0.005))
        candidates.append(Candidate([run]))
    lost = check_structure(candidates)
    choice = Choice(Ranking(candidates, scores), lost)
    return [choice.standings[candidate] for candidate in candidates]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ({"a": (0.9, 0.6), "b": (0.8, 0.6)}, ["best", "worse"]),
        ({"a": (0.9, 0.6), "b": (0.89, 0.6)}, ["best, but not clearly", "cannot be told apart from the best"]),
        ({"a": (0.9, 0.6), "harmony": (0.82, 0.75)}, ["best on balance", "trade-off"]),
        ({"a": (0.85, 0.7), "pca": (0.9, 0.05)}, ["best on balance", "trade-off"]),
        ({"a": (0.9, 0.1), "noise": (0.2, 1.0)}, ["best", "worse"]),
        ({"a": (0.9, 0.6, -500), "told": (0.4, 0.9, -400)}, ["best", "worse"]),
        ({"a": (0.9, 0.8), "b": (0.9, 0.5, -500), "c": (0.9, 0.5, -550)}, ["best on balance", "trade-off", "worse"]),
    ],
)
def test_a_candidate_is_worse_only_if_it_leads_in_nothing(rows, expected):
    assert standings(**rows) == expected


@pytest.fixture
def batches():
    """Counts in two batches, with embeddings that keep the batches, remove them, or remove everything."""
    adata = ve.datasets.simulate_counts(700, 150, n_types=4, n_batches=2, type_effect=0.5, batch_effect=0.7)
    counts, rng = adata.X.toarray(), np.random.default_rng(0)
    logs = adata.layers["logs"] = np.log1p(300 * counts / counts.sum(axis=1, keepdims=True))
    centred = logs.copy()
    for rows in adata.obs.groupby("batch").indices.values():
        centred[rows] -= logs[rows].mean(axis=0)
    adata.obsm["apart"], adata.obsm["mixed"] = (PCA(10, random_state=0).fit_transform(x) for x in (logs, centred))
    adata.obsm["noise"] = rng.normal(size=(700, 10))
    adata.obsm["blurred"] = adata.obsm["mixed"] + 2 * adata.obsm["mixed"].std() * adata.obsm["noise"]
    return adata


@pytest.mark.parametrize(("layer", "withheld"), [(None, "molecules"), ("logs", "genes")])
def test_without_labels_mixing_wins_only_with_the_structure(batches, layer, withheld):
    del batches.obs["cell_type"]
    result = ve.tl.compare(batches, {key: key for key in ("noise", "blurred", "apart", "mixed")}, layer=layer)
    assert result.params["chosen"] == "mixed" and result.params["withheld"] == withheld
    assert result.table["standing"].tolist() == ["worse", "worse", "worse", "best"]
    assert result.table["structure_kept"]["noise"] < 0.1 and result.table["kbet_rejection"]["noise"] < 0.05
    assert repr(result).splitlines()[1] == "  -  'mixed' is best: use it."


@pytest.mark.parametrize("as_logs", [False, True])
def test_without_labels_two_dimensions_do_not_win_by_mixing(as_logs):
    """Twelve types lie apart on a grid, so neighbours show no loss."""
    adata = ve.datasets.simulate_counts(900, 200, n_types=12, n_batches=2, type_effect=0.6, batch_effect=0.3)
    types, rng = adata.obs.pop("cell_type").cat.codes.to_numpy(), np.random.default_rng(0)
    adata.obsm["grid"] = np.column_stack(np.divmod(types, 4)) + 0.1 * rng.normal(size=(900, 2))
    adata.obsm["wide"] = np.eye(12)[types] + 0.1 * rng.normal(size=(900, 12))
    adata.obsm["wide"][:, 0] += 0.3 * adata.obs["batch"].cat.codes.to_numpy()
    adata.X = adata.X.log1p() if as_logs else adata.X
    table = ve.tl.compare(adata, {"grid": "grid", "wide": "wide"}).table
    assert table["structure_kept"]["grid"] > 0.9 and table["within_label_mixing"].idxmax() == "grid"
    assert table["linear_structure_kept"].tolist() == pytest.approx([2 / 10, 1], abs=0.2)
    assert table["standing"].tolist() == ["worse", "best"]


def test_with_labels_they_decide_whether_mixing_counts(batches):
    types = np.eye(4)[batches.obs["cell_type"].cat.codes]
    batches.obsm["types"] = types + 0.05 * batches.obsm["noise"][:, :4]
    result = ve.tl.compare(batches, {key: key for key in ("noise", "apart", "types")})
    assert result.per_score.loc["within_label_mixing", "standing"].tolist() == ["not comparable", "worse", "best"]


def test_having_seen_every_molecule_is_no_advantage():
    """In cells of one kind, neighbours by the counts themselves share only noise."""
    rng = np.random.default_rng(0)
    kinds = rng.integers(2, size=600)
    rates = rng.gamma(2, 1, 60) * np.exp(0.5 * rng.normal(size=(2, 60)))
    adata = ad.AnnData(np.float32(rng.poisson(rates[kinds])))
    adata.obsm["true"] = 10.0 * kinds[:, None] + rng.normal(size=(600, 2))
    adata.obsm["leaky"] = np.column_stack([100 * kinds, np.sqrt(adata.X)])
    kept = ve.tl.compare(adata, {"true": "true", "leaky": "leaky"}).table["structure_kept"]
    assert kept["leaky"] < kept["true"] + 0.05


def test_nothing_is_recommended_on_mixing_alone_or_if_all_lose_structure(batches):
    del batches.obs["cell_type"]
    result = ve.tl.compare(batches, {"noise": "noise", "blurred": "blurred"})
    assert result.params["chosen"] is None and result.notes["summary"].startswith("Use none")
    assert set(result.table["standing"]) == {"loses structure"}
    result = ve.tl.compare(ad.AnnData(obs=batches.obs, obsm=batches.obsm), {"noise": "noise", "mixed": "mixed"})
    assert result.params["chosen"] is None and set(result.table["standing"]) == {"not comparable"}


def test_the_scib_table_is_that_of_single_calls_with_one_pca(batches, monkeypatch):
    fits, fit = [], evaluation.every_gene_pca
    monkeypatch.setattr(evaluation, "every_gene_pca", lambda *args: fits.append(1) or fit(*args))
    keys = ["noise", "mixed"]
    table = ve.tl.scib(batches, use_rep=keys).scib
    compared = ve.tl.compare(batches, dict(zip(["noise", "PCA"], keys, strict=True)), suite="scib")
    assert len(fits) == 2 and list(table.index) == ["mixed", "noise"]
    assert set(compared.scib.index) == {"PCA", "PCA (reference)", "noise"}
    assert compared.scib["pcr_comparison"]["PCA (reference)"] == 0
    single = ve.tl.scib(batches, use_rep="mixed").scores[list(SCIB)]
    for row in (table.loc["mixed"], compared.scib.loc["PCA"], compared.table.loc["PCA", list(SCIB)]):
        np.testing.assert_allclose(row.to_numpy(float), single, atol=1e-6)

    for key, rows in (("scib", ["mixed"]), ("compare", list(compared.scib.index))):
        ax = ve.pl.scib(batches, key)
        assert [label.get_text() for label in ax.get_yticklabels()] == rows
        assert f"{single['total']:.2f}" in [text.get_text() for text in ax.texts]
    assert "1.00" in [text.get_text() for text in ve.pl.scib(batches, "compare", min_max_scale=True).texts]
    plt.close("all")


def test_bad_scib_arguments_are_refused(batches):
    for call, error, words in (
        (lambda: ve.tl.scib(batches, use_rep=["mixed", "mixd"]), KeyError, "Did you mean 'mixed'"),
        (lambda: ve.tl.scib(batches, use_rep=batches.obsm["mixed"]), TypeError, "list of keys"),
        (lambda: ve.tl.compare(batches, {"a": "mixed"}, suite="scIB"), ValueError, "suite must be"),
        (lambda: ve.tl.compare(batches, {"a": "mixed"}, unintegrated_rep="apart"), ValueError, "suite='scib'"),
        (lambda: ve.tl.compare(batches, {"a": [["mixed"]]}), TypeError, "one list"),
        (lambda: ve.tl.compare(batches, {"a": []}), ValueError, "empty"),
    ):
        with pytest.raises(error, match=words):
            call()
    assert "vae_eval" not in batches.uns
