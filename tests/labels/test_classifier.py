import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from benchmarks.probe_coverage import EVEN, twins
from vae_eval.metrics.labels import classification
from vae_eval.metrics.labels.logistic import fit_logistic
from vae_eval.metrics.stats.jackknife import classification_scores


@pytest.mark.parametrize(
    ("n_classes", "n_dimensions", "separation"),
    [(2, 5, 0.5), (2, 5, 10), (7, 10, 1), (7, 10, 10), (40, 40, 0.5), (3, 2500, 0.05)],
)
@pytest.mark.parametrize("warm", [False, True])
def test_logistic_regression_equals_scikit_learn(n_classes, n_dimensions, separation, warm):
    rng = np.random.default_rng(0)
    codes = rng.integers(n_classes, size=500)
    values = rng.normal(0, separation, (n_classes, n_dimensions))[codes] + rng.normal(size=(500, n_dimensions))
    values = values * 10.0 ** rng.integers(-4, 4, n_dimensions) + 1000
    values[:, 0] = 0.1
    ours = fit_logistic(values[:400], codes[:400], fit_logistic(values, codes) if warm else None)
    scaled = StandardScaler().fit(values[:400]).transform(values)
    theirs = LogisticRegression(tol=1e-10, max_iter=10_000).fit(scaled[:400], codes[:400])
    slopes = (np.diff(ours.weights, axis=0) if n_classes == 2 else ours.weights)[:, :-1]
    np.testing.assert_allclose(slopes, theirs.coef_, atol=5e-3)
    assert np.mean(ours.predict(values[400:]) == theirs.predict(scaled[400:])) >= 0.99


def noisy_predictions(seed, n_cells=60, n_classes=4):
    rng = np.random.default_rng(seed)
    truth = np.arange(n_cells) % n_classes
    return truth, np.where(rng.random(n_cells) < rng.random(), truth, rng.integers(n_classes + 1, size=n_cells))


@given(st.integers(0, 1000))
def test_scores_equal_scikit_learn(seed):
    truth, predicted = noisy_predictions(seed)
    counts = classification.confusion(truth, predicted, 5)
    np.testing.assert_array_equal(counts, metrics.confusion_matrix(truth, predicted, labels=range(5)))
    assert classification.accuracy(counts) == pytest.approx(metrics.accuracy_score(truth, predicted))
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        truth, predicted, labels=range(4), average=None, zero_division=np.nan
    )
    table = classification.per_class(counts, np.array(list("abcde")))[:4]
    np.testing.assert_allclose(table[["precision", "recall", "f1"]].T, [precision, recall, f1])
    assert classification.macro_f1(counts) == pytest.approx(f1.mean())


@given(st.integers(0, 1000))
def test_the_closed_form_jackknife_equals_leaving_each_cell_out(seed):
    truth, predicted = noisy_predictions(seed)
    for name, score in classification_scores(truth, predicted, 5).items():
        measure = getattr(classification, name)
        left_out = [
            measure(classification.confusion(np.delete(truth, i), np.delete(predicted, i), 5)) for i in range(60)
        ]
        np.testing.assert_allclose(score.value + score.changes, left_out, atol=1e-12)


def test_a_few_cells_without_an_error_leave_doubt():
    truth = np.arange(12) % 2
    assert classification_scores(truth, truth, 2)["macro_f1"].estimate().low < 0.9


def test_the_paired_interval_covers_a_true_tie():
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        data = twins(400, EVEN, 0.6, rng)
        codes = data.obs["cell_type"].factorize()[0]
        first, second = (
            classification_scores(codes[300:], fit_logistic(z[:300], codes[:300]).predict(z[300:]), 6)["macro_f1"]
            for z in data.obsm.values()
        )
        _, low, high = (first - second).estimate()
        covered.append(low <= 0 <= high)
    assert 0.92 <= np.mean(covered) < 1
