"""Take the measurements, each of ours in a process of its own.

Those processes are forked from a server that has imported the libraries but nothing of `vae_eval`.
"""

import contextlib
import io
import logging
import multiprocessing
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import matplotlib
from numba.core import event

import vae_eval as ve
from benchmarks.sweep import inputs
from benchmarks.sweep.jobs import JOBS, SOURCES
from benchmarks.sweep.peers import PEERS
from benchmarks.timing import best_of, peak_megabytes

# A first call that takes longer is not repeated: base cases and jobs with a peer, then the rest.
_LONG_SECONDS, _LONG_VARIATION_SECONDS = 8, 1
_REPEATED_UNDER_SECONDS = 0.3
_PEER_SECONDS = 120  # with its warming up
_LIBRARIES = [
    *("anndata", "mudata", "numba", "igraph", "joblib", "jinja2", "typer", "threadpoolctl"),
    *("scipy.linalg", "scipy.special", "scipy.sparse.csgraph", "scipy.sparse.linalg"),
    *("matplotlib.pyplot", "matplotlib.backends.backend_agg"),
]
_IMPORTS = """
from time import perf_counter as now
start = now(); import anndata; middle = now(); import vae_eval
print(middle - start, now() - middle)
"""


def preload(with_scvi):
    """Choose the libraries that the server imports."""
    multiprocessing.set_forkserver_preload(_LIBRARIES + ["scvi"] * with_scvi)


def process():
    """Return a fresh process, as an executor."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), _quieten)


def _quieten():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    matplotlib.use("Agg")
    ve.settings.progress = False


def ours(name, case):
    """Return a job's times and memory, and its result. A run that made its input or compiled a kernel is repeated."""
    source = JOBS[name].source
    if source and not inputs.results_file(case, source).exists():
        ours(source, case)
    for _ in range(3):
        with process() as fresh:
            if measured := fresh.submit(_measure, name, case).result():
                return measured
    raise RuntimeError(f"{name} compiles a kernel in every process.")


def _measure(name, case):
    job, cached = JOBS[name], set(inputs.CACHE.glob("*"))
    with contextlib.redirect_stdout(io.StringIO()):
        arguments = job.load(case)
    if set(inputs.CACHE.glob(f"{case.cells}-*")) - cached:
        return None
    before = peak_megabytes()
    with event.install_recorder("numba:compile") as compiled:
        first, busy, result = _timed(job, arguments)
    if compiled.buffer:
        return None
    row = {"first": first, "warm": None, "busy": busy, "megabytes": peak_megabytes() - before}
    if first < (_LONG_SECONDS if case.varied == "base" or name in PEERS else _LONG_VARIATION_SECONDS):
        row["warm"], row["busy"], _ = _timed(job, arguments)
        if row["warm"] < _REPEATED_UNDER_SECONDS:
            row["warm"] = min(row["warm"], best_of(lambda: job.call(*arguments), 2)[0])
    if name in SOURCES:
        inputs.keep_results(case, name, arguments[0])
    return row, result if name in PEERS else None


def _timed(job, arguments):
    """Return the seconds of one call, how many cores were busy on average, and the result."""
    start = time.process_time()
    seconds, result = best_of(lambda: job.call(*arguments), 1)
    return seconds, (time.process_time() - start) / seconds, result


class _TooSlow(BaseException):
    """Not an Exception, which a peer might catch."""


def _give_up(*_):
    raise _TooSlow


def theirs(name, case, result):
    """Return the peer's time and the scores that differ from ours by more than is allowed, or nothing if it is slow."""
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(_PEER_SECONDS)
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            seconds, scores = PEERS[name].run(case, result)
    except _TooSlow:
        return {}
    finally:
        signal.alarm(0)
    apart = {score: (own, other) for score, (own, other, allowed) in scores.items() if not abs(own - other) <= allowed}
    return {"peer": seconds, "disagree": apart}


def imports(repeats=3):
    """Return the seconds that a new interpreter takes to import anndata, and then vae_eval."""
    runs = [subprocess.check_output([sys.executable, "-c", _IMPORTS]).split() for _ in range(repeats)]
    return dict(
        zip(("anndata", "vae_eval"), (min(map(float, times)) for times in zip(*runs, strict=True)), strict=True)
    )
