"""Time two ways of getting the same numbers, and report their ratio."""

import resource
import sys
import time


def best_of(work, repeats=3):
    """Run `work` several times, and return the shortest time in seconds with the last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def peak_megabytes():
    """Return the most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def report(task, ours, theirs, target):
    """Print one line: both times, the ratio, and whether it meets the target."""
    ratio = theirs / ours
    verdict = "met" if ratio >= target else "MISSED"
    print(f"{task}: {ours:.2f} s against {theirs:.2f} s, {ratio:.1f}x (target {target:g}x, {verdict})", flush=True)
