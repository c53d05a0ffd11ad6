from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import vae_eval as ve
from vae_eval.evaluate.alignment.evaluation import align
from vae_eval.evaluate.setup.arguments import resolve
from vae_eval.evaluate.setup.presets import SINGLE_TOOL
from vae_eval.metrics.alignment import matching as alignment
from vae_eval.metrics.stats import sampling

SCORES = [
    "foscttm",
    "recall_at_10",
    "within_type_foscttm",
    "modality_mixing",
    "label_transfer_accuracy",
    "worst_direction_macro_f1",
    "cca_foscttm",
    "foscttm_gain",
]


@pytest.fixture
def skewed(paired):
    """Two common types that align well, and two rare ones that do not."""
    rng = np.random.default_rng(0)
    types = np.repeat(np.arange(4), [1500, 900, 60, 12])
    cells = rng.normal(0, 2, (4, 5))[types] + rng.normal(size=(len(types), 5))
    a, b = (cells + rng.normal(size=cells.shape) * np.where(types < 2, 0.3, 2)[:, None] for _ in range(2))
    return paired(types.astype(str), a=a, b=b)


def score(mdata, **options):
    return ve.tl.align(mdata, use_rep="X_z", label_key="cell_type", **options)


def test_sampled_ranks_are_those_among_all_cells():
    rng = np.random.default_rng(0)
    a, b = rng.integers(-4, 5, (2, 1200, 3)).astype(np.float32)
    labels, asked = rng.integers(-1, 6, 1200), np.flatnonzero(rng.random(1200) < 0.2)
    for some, every in zip(*(alignment.partner_ranks(a, b, labels, rows) for rows in (asked, None)), strict=True):
        np.testing.assert_array_equal(some.closer, every.closer[:, asked])
        np.testing.assert_array_equal(some.tied, every.tied[:, asked])
        np.testing.assert_array_equal(some.rivals, every.rivals[asked])


def test_the_recall_curve_is_the_weighted_mean_recall_despite_ties():
    rng = np.random.default_rng(0)
    ranks = alignment.partner_ranks(*rng.integers(0, 3, (2, 90, 2)).astype(np.float32))[0]
    ks, weights = np.arange(1, 90), rng.uniform(1, 9, 90)
    expected = [np.average(ranks.recall(k).mean(axis=0), weights=weights) for k in ks]
    np.testing.assert_allclose(ranks.recall_curve(ks, weights), expected)


def test_votes_from_the_pooled_search_equal_brute_force():
    rng = np.random.default_rng(0)
    a, b = rng.integers(-4, 5, (2, 300, 2)).astype(np.float32)
    labels, asked = rng.integers(-1, 4, 300), np.arange(0, 300, 3)
    nearby = alignment.foreign_neighbors(a, b, 12, asked)[1]
    assert 0.1 < ((np.append(labels, -1)[nearby] >= 0).sum(axis=1) >= 5).mean() < 0.9
    votes = labels[labels >= 0][np.argsort(cdist(b[asked], a[labels >= 0]), kind="stable")[:, :5]]
    found = alignment.transfer_labels(a, labels, b[asked], 5, nearby)
    np.testing.assert_array_equal(found, [np.bincount(row).argmax() for row in votes])


def test_samples_are_unbiased_and_their_intervals_cover_the_exact_scores(skewed):
    exact = score(skewed).scores[SCORES]
    runs = np.array([score(skewed, sample_size=300, rng=seed).intervals.loc[SCORES] for seed in range(24)])
    values, low, high = runs.transpose(2, 0, 1)
    assert (abs(values.mean(axis=0) - exact) < 4 * values.std(axis=0) / np.sqrt(24)).all()
    assert 0.9 < ((low <= exact.to_numpy()) & (exact.to_numpy() <= high)).mean()
    assert ((high - low).mean(axis=0) < 10 * values.std(axis=0)).all()


def test_a_sample_is_declared_and_keeps_rare_types_and_chance_levels(skewed):
    exact, result = score(skewed), score(skewed, sample_size=300)
    assert "sample" not in exact.notes and "against all 2,472 pairs" in result.notes["sample"]
    assert result.provenance["sizes"]["aligned cells"] == 300
    unchanged = [name for name in exact.scores.index if name.startswith(("chance_", "balanced_", "n_"))]
    assert result.scores[unchanged].equals(exact.scores[unchanged])
    rare = ("a", "b", ["2", "3"]), ["n_cells", "foscttm", "label_transfer_accuracy"]
    np.testing.assert_allclose(result.per_label.loc[rare], exact.per_label.loc[rare])


def test_auto_samples_only_past_the_stated_size(skewed, monkeypatch):
    exact = score(skewed)
    monkeypatch.setattr(sampling, "EXACT_BY_DEFAULT", 2000)
    monkeypatch.setattr(sampling, "_SCORED", 200)
    assert score(skewed).provenance["sizes"]["aligned cells"] == 200
    assert score(skewed, sample_size="all").intervals.equals(exact.intervals)


def test_a_presets_cap_does_not_flatter_recall(skewed):
    exact = score(skewed).scores
    capped = align(
        resolve(skewed, label_key="cell_type", preset=replace(SINGLE_TOOL, embedding_cells=800)), use_rep="X_z"
    )
    assert "preset='full'" in capped.notes["sample"] and capped.scores["n_pairs"] == 2472
    for name in ("recall_at_10", "worst_direction_macro_f1"):
        assert capped.estimates[name].low < exact[name] < capped.estimates[name].high


def test_work_past_the_limit_and_odd_sizes_are_refused(skewed, monkeypatch):
    with pytest.raises(ValueError, match="sample_size must be"):
        score(skewed, sample_size=0.5)
    points = np.broadcast_to(np.float32(0), (sampling.EXACT_AT_MOST + 1, 2))
    with pytest.raises(ValueError, match="past the limit"):
        ve.metrics.foscttm(points, points)
    monkeypatch.setattr(sampling, "EXACT_AT_MOST", 2000)
    monkeypatch.setattr(sampling, "_SCORED", 200)
    with pytest.raises(ValueError, match="past the limit"):
        score(skewed, sample_size="all")
    assert "vae_eval" not in skewed.uns
