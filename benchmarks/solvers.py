"""Time whole tools with each hand-written solver, and with the fastest library that could replace it.

    python -m benchmarks.solvers logistic kmeans eigenvectors pca

A solver stays in the package only while the library makes some tool more than 15% slower. Both sides take turns in
one process, and each time is the best of its warm calls.
"""

import argparse
import functools
import warnings
from unittest.mock import patch

import numpy as np
import sklearn
from scipy.sparse.linalg import LinearOperator, eigsh
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression

import vae_eval as ve
from benchmarks.sweep.cases import Case
from benchmarks.sweep.jobs import JOBS
from benchmarks.timing import best_of
from vae_eval._call import thread_pools
from vae_eval.metrics.labels import kmeans, logistic
from vae_eval.metrics.linalg import diffusion, pca

SMALL, LARGE, MANY_TYPES = Case(cells=2_000), Case(), Case(types=200)
UNCHECKED = {"assume_finite": True, "skip_parameter_validation": True}


def sklearn_logistic(tol, loss, weights, _):
    """Minimise the probe's loss by L-BFGS in single precision, from the same warm start."""
    model = LogisticRegression(tol=tol, max_iter=10_000, warm_start=True)
    model.coef_, model.intercept_ = np.float32(weights[:, :-1]), np.float32(weights[:, -1])
    with sklearn.config_context(**UNCHECKED):
        model.fit(np.ascontiguousarray(loss.inputs[:-1].T, np.float32), loss.codes)
    return np.column_stack([model.coef_, model.intercept_]), None


class LossWithCodes(logistic._Loss):
    """The probe's loss, which keeps the classes for scikit-learn and sums nothing."""

    def __init__(self, inputs, codes, n_classes):
        self.inputs, self.codes = inputs, codes


def sklearn_lloyd(points, start):
    """Run one k-means start on one thread, so that its result does not depend on the threads."""
    if isinstance(start, np.ndarray):
        start = {"n_clusters": len(start), "init": start}
    with thread_pools().limit(limits=1, user_api="openmp"), sklearn.config_context(**UNCHECKED):
        model = KMeans(n_init=1, **start).fit(points)
    return kmeans._Run(model.cluster_centers_, model.labels_)


def sklearn_seeds(points, panels, n_clusters, rng):
    """Leave the seeding to scikit-learn."""
    return {"n_clusters": n_clusters, "random_state": int(rng.integers(2**31))}


def scipy_components(block, mean, weights, k):
    """Find principal components a vector at a time, without the scatter matrix."""

    def times(vector):
        weighted = vector.ravel() * weights
        scores = block @ weighted.astype(block.dtype) - mean @ weighted
        return (block.T @ scores.astype(block.dtype) - mean * scores.sum()) * weights

    scatter = LinearOperator((len(mean), len(mean)), times, dtype=np.float32)
    start = np.random.default_rng(0).standard_normal(len(mean), np.float32)
    return [part.astype(np.float64) for part in eigsh(scatter, k, which="LA", v0=start, tol=1e-6)]


def scipy_eigenpairs(matrix, deflated, wanted, ours=diffusion.leading_eigenpairs):
    """Run ARPACK in single precision at our tolerance. Small matrices keep their dense decomposition."""
    n = matrix.shape[0]
    if n <= diffusion._DENSE_UP_TO:
        return ours(matrix, deflated, wanted)
    operator = LinearOperator((n, n), lambda x: matrix @ x - deflated.T @ (deflated @ x), dtype=np.float32)
    start = np.random.default_rng(0).standard_normal(n, np.float32)
    values, vectors = eigsh(operator, wanted, tol=diffusion._TOLERANCE, v0=start)
    return values.astype(np.float64), vectors.T


def _logistic_at(tol):
    return patch.multiple(logistic, _Loss=LossWithCodes, _minimise=functools.partial(sklearn_logistic, tol))


TOOLS = {name: JOBS[name] for name in ("tl.probe", "tl.mixing", "tl.scib")}
TOOLS["tl.cluster"] = JOBS["tl.cluster"]._replace(call=lambda a: ve.tl.cluster(a, use_rep="latent", method="kmeans"))

# For each solver: its replacements by name, and the tools and cases to time.
SOLVERS = {
    "logistic": (
        {"scikit-learn, converged": _logistic_at(1e-6), "scikit-learn, default tolerance": _logistic_at(1e-4)},
        [("tl.probe", case) for case in (SMALL, LARGE, MANY_TYPES)],
    ),
    "kmeans": (
        {"scikit-learn": patch.multiple(kmeans, _seeds=sklearn_seeds, _lloyd=sklearn_lloyd)},
        [("tl.scib", SMALL), ("tl.scib", LARGE), ("tl.scib", MANY_TYPES), ("tl.cluster", SMALL), ("tl.cluster", LARGE)],
    ),
    "eigenvectors": (
        {
            "SciPy's eigsh": patch.object(diffusion, "leading_eigenpairs", scipy_eigenpairs),
            "our Lanczos without blocks": patch.object(diffusion, "_BLOCKS_FROM", np.inf),
        },
        [("tl.scib", case) for case in (SMALL, LARGE, Case(cells=100_000, dims=10, types=12))],
    ),
    "pca": (
        {
            "SciPy's eigsh on the sparse matrix": patch.multiple(
                pca, _MAX_COVARIANCE_FEATURES=0, _leading_of_many=scipy_components
            )
        },
        [(tool, case) for tool in ("tl.mixing", "tl.probe") for case in (SMALL, LARGE)],
    ),
}


def compare(tool, case, replacements, repeats):
    """Print the tool's time as it is, and with each replacement."""
    call = functools.partial(TOOLS[tool].call, *TOOLS[tool].load(case))
    times = {name: [] for name in ("ours", *replacements)}
    for _ in range(repeats):
        times["ours"].append(best_of(call, 1)[0])
        for name, replacement in replacements.items():
            with replacement:
                times[name].append(best_of(call, 1)[0])
    ours = min(times.pop("ours"))
    others = "; ".join(f"{name} {min(t):.2f} s ({min(t) / ours - 1:+.0%})" for name, t in times.items())
    print(f"{tool}, {case.cells:,} cells × {case.dims}, {case.types} types: {ours:.2f} s; {others}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("solvers", nargs="+", choices=list(SOLVERS))
    parser.add_argument("--repeats", type=int, default=4)
    arguments = parser.parse_args()
    ve.settings.progress = False
    warnings.simplefilter("ignore")
    for solver in arguments.solvers:
        replacements, runs = SOLVERS[solver]
        for tool, case in runs:
            compare(tool, case, replacements, arguments.repeats)
