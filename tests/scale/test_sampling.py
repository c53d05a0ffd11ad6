import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score
from sklearn.neighbors import NearestNeighbors

import vae_eval as ve
from benchmarks.sampling import DEFAULT, atlas, capped
from vae_eval.evaluate.integration.mixing import capped_mixing
from vae_eval.evaluate.setup.arguments import resolve
from vae_eval.metrics.stats import intervals, sampling
from vae_eval.metrics.stats.jackknife import classification_scores


@pytest.fixture(scope="module")
def cells():
    return atlas(20_000, n_types=6, rarest=0.003)


@pytest.fixture(scope="module")
def exact(cells):
    return capped(cells, cells.n_obs, cells.n_obs, 0)


def groups(seed, n=5_000):
    rng = np.random.default_rng(seed)
    return rng.choice([-1, 0, 1, 2], n, p=[0.1, 0.8, 0.09, 0.01]), rng.choice(2, n, p=[0.95, 0.05])


@given(st.integers(0, 100), st.integers(700, 6_000))
def test_a_sample_starts_uniform_and_holds_the_small_groups(seed, size):
    labels, batches = groups(seed)
    drawn = sampling.stratified(len(labels), size, [labels, batches])
    np.testing.assert_array_equal(drawn.rows[: drawn.n_uniform], np.arange(min(size, len(labels))))
    assert np.isin(np.flatnonzero(labels == 2), drawn.rows).all()
    assert np.sum(batches[drawn.rows] == 1) > 160
    even, weights = drawn.uniform_within(labels[drawn.rows])
    common = even & (labels[drawn.rows] == 0)
    np.testing.assert_array_equal(drawn.rows[common], np.flatnonzero(labels[:size] == 0))
    assert weights[common] == pytest.approx(max(1, len(labels) / size))


def test_weighted_means_are_unbiased_and_their_intervals_cover():
    labels, batches = groups(0)
    values = 5.0 * (labels == 2) + 3 * batches + np.random.default_rng(1).normal(size=len(labels))
    found = []
    for seed in range(400):
        order = np.random.default_rng(seed).permutation(len(values))
        drawn = sampling.stratified(len(values), 600, [labels[order], batches[order]])
        mean, influence = drawn.mean(values[order][drawn.rows])
        found.append(intervals.around(mean, drawn.error(influence)))
    means, lows, highs = np.transpose(found)
    assert abs(means.mean() - values.mean()) < 3 * means.std() / np.sqrt(len(means))
    assert 0.92 < np.mean((lows <= values.mean()) & (values.mean() <= highs)) < 0.98


@given(st.integers(0, 100), st.integers(1, 40), st.floats(0, 1))
def test_quantiles_with_equal_weights_are_numpys(seed, n, share):
    values = np.random.default_rng(seed).normal(size=n)
    assert sampling.quantiles(values, np.full(n, 3.0), share) == pytest.approx(np.quantile(values, share))


@given(st.integers(0, 100))
def test_weighted_classification_equals_scikit_learn_and_leaving_cells_out(seed):
    rng = np.random.default_rng(seed)
    truth, weights = np.arange(60) % 3, rng.uniform(1, 3, 60)
    predicted = np.where(rng.random(60) < 0.7, truth, rng.integers(3, size=60))
    found = classification_scores(truth, predicted, 3, weights)
    for name, oracle in (
        ("accuracy", accuracy_score),
        ("macro_f1", lambda *a, **k: f1_score(*a, average="macro", **k)),
    ):
        assert found[name].value == pytest.approx(oracle(truth, predicted, sample_weight=weights))
        without_first = oracle(truth[1:], predicted[1:], sample_weight=weights[1:])
        assert found[name].changes[0] == pytest.approx(without_first - found[name].value)


def test_a_capped_sample_gives_the_scores_of_all_cells(cells, exact):
    runs = [capped(cells, 3_000, 6_000, seed) for seed in range(5)]
    for name in ("accuracy", "macro_f1", "label_conservation", "within_label_mixing", "least_mixed_batch"):
        assert sum(run[name].low <= exact[name].value <= run[name].high for run in runs) >= 4, name


def test_a_rare_type_that_is_lost_lowers_the_score_although_a_uniform_sample_would_miss_it():
    cells = atlas(20_000, n_types=3, rarest=0.0005)
    rare = cells.obs["cell_type"] == "type 2"
    cells.obsm["latent"][rare] = cells.obsm["latent"][~rare][: rare.sum()] + 0.01
    assert capped(cells, 1_000, 1_000, 0, stratify=False)["macro_f1"].value > 0.9
    assert capped(cells, 1_000, 1_000, 0)["macro_f1"].value < 2 / 3


def test_sampled_mixing_looks_at_neighbours_among_all_cells(cells, exact):
    result = ve.tl.mixing(cells, use_rep="latent", sample_size=1_000)
    for name in ("kbet_rejection", "ilisi", "local_silhouette", "mean_kbet_rejection", "within_label_mixing"):
        assert result.estimates[name].low <= exact[name].value <= result.estimates[name].high, name
    scored = np.flatnonzero(cells.obs["mixing_local_silhouette"].notna())
    assert len(scored) == result.provenance["sizes"]["cells scored for mixing"] < 2_000
    assert "against 20,000" in result.notes["sampled"]
    points, batches = cells.obsm["latent"], cells.obs["batch"].cat.codes.to_numpy()
    distances, around = (part[:, 1:] for part in NearestNeighbors().fit(points).kneighbors(points[scored[:50]], 101))
    own = batches[around] == batches[scored[:50], None]
    mixed = own.any(axis=1) & ~own.all(axis=1)
    a, b = (distances[mixed].mean(axis=1, where=side[mixed]) for side in (own, ~own))
    found = cells.obs["mixing_local_silhouette"].to_numpy()[scored[:50]][mixed]
    np.testing.assert_allclose(found, (b - a) / np.maximum(a, b), atol=1e-4)


def test_the_size_decides_between_exact_sampled_and_refused():
    assert sampling.scored_size(250_000, "auto") == 250_000
    assert sampling.scored_size(250_001, "auto") == sampling.scored_size(10**9, "auto") == 20_000
    assert sampling.scored_size(2_000_000, "all") == 2_000_000
    with pytest.raises(ValueError, match="limit for all-pairs work"):
        sampling.scored_size(2_000_001, "all")


@pytest.mark.parametrize("size", [0, 0.1, True, None, "exact"])
def test_a_senseless_sample_size_is_refused(cells, size):
    with pytest.raises(ValueError, match="sample_size must be"):
        ve.tl.mixing(cells, use_rep="latent", sample_size=size)


def test_a_small_sample_of_many_batches_still_finds_the_one_that_lies_apart():
    cells = atlas(4_000, n_types=2, rarest=0.05)
    cells.obs["batch"] = (np.arange(cells.n_obs) % 100).astype(str)
    cells.obsm["latent"][cells.obs["batch"] == "7"] += 50
    for seed in range(5):
        result = ve.tl.mixing(cells, use_rep="latent", sample_size=100, rng=seed)
        assert result.params["least_mixed_batch"] == "7"
        assert result.estimates["least_mixed_batch"].high < 0.3
        assert result.per_batch["kbet_rejection"].notna().all()


def thinned_mixing(cells, cap):
    preset = dataclasses.replace(DEFAULT, embedding_cells=cap, neighbour_cells=cap)
    return capped_mixing(resolve(cells, use_rep="latent", label_key="cell_type", batch_key="batch", preset=preset))


def test_a_batch_that_the_uniform_sample_misses_is_not_denied():
    cells = atlas(12_000, n_types=2, rarest=0.05)
    drawn = resolve(cells, preset=dataclasses.replace(DEFAULT, embedding_cells=400)).cells
    tiny = np.isin(np.arange(cells.n_obs), np.setdiff1d(np.arange(cells.n_obs), drawn)[:30])
    cells.obs["batch"] = np.where(tiny, "tiny", "large")
    cells.obsm["latent"][tiny] += 50
    result = thinned_mixing(cells, 400)
    assert result.per_batch.loc["tiny", "n_cells"] == 30 and result.estimates["least_mixed_batch"].high < 1 / 3


def test_scores_that_a_subsample_would_flatter_are_left_out():
    scores = thinned_mixing(atlas(8_000, n_types=2, rarest=0.05), 1_000).scores
    assert scores[["kbet_rejection", "ilisi", "local_silhouette", "mean_kbet_rejection"]].isna().all()
    assert scores[["within_label_mixing", "label_conservation"]].notna().all()
