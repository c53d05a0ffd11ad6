"""Time every tool, plot and report across sizes and shapes of data, beside its peer, and print the tables.

    python -m benchmarks.sweep --json sweep.json
    python -m benchmarks.sweep --json sweep.json --jobs tl.probe pl. --cases 20000 types --no-peers

Data and models are made on first use and kept in `benchmarks/.cache/sweep`, or in `VAE_EVAL_SWEEP_CACHE`.
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.sweep import cases, inputs, measuring, tables
from benchmarks.sweep.jobs import JOBS
from benchmarks.sweep.peers import PEERS


def parse():
    """Read the options."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", nargs="*", default=[""], help=f"starts of names among: import, {', '.join(JOBS)}")
    parser.add_argument("--sizes", type=int, nargs="+", default=cases.SIZES, help="numbers of cells")
    parser.add_argument("--cases", nargs="+", help="such as base, 20000, genes or genes=500; by default all")
    parser.add_argument("--no-peers", action="store_true", help="time our side only, keeping the peers' saved times")
    parser.add_argument("--json", type=Path, help="a file of measurements, to which each new one is added")
    return parser.parse_args()


def main():
    """Measure what the options select. Exit with an error if a call fails or a peer disagrees."""
    options = parse()
    saved = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    measured, problems = saved.setdefault("jobs", {}), []
    jobs = {name: job for name, job in JOBS.items() if name.startswith(tuple(options.jobs))}
    grid = [c for c in cases.grid(options.sizes) if not options.cases or {c.name, c.varied} & set(options.cases)]
    measuring.preload(any(job.load is inputs.trained or name == "cli.gates" for name, job in jobs.items()))
    if "import".startswith(tuple(options.jobs)):
        saved["imports"] = measuring.imports()

    def save():
        if options.json:
            options.json.write_text(json.dumps(saved, indent=1))

    save()
    with measuring.process() as for_peers:
        for name, case in ((name, case) for name, job in jobs.items() for case in grid if job.covers(case)):
            try:
                row, result = measuring.ours(name, case)
                measured.setdefault(name, {}).setdefault(case.name, {}).update(row)
                if name in PEERS and case.name not in PEERS[name].too_slow and not options.no_peers:
                    row |= for_peers.submit(measuring.theirs, name, case, result).result()
                    measured[name][case.name].update(row)
                    assert not row.get("disagree"), f"ours and the peer's differ: {row['disagree']}"
                progress = ", ".join(f"{key} {value:.2f}" for key, value in row.items() if isinstance(value, float))
            except Exception as error:  # noqa: BLE001  one failure must not cost the rest of the run
                progress = repr(error)
                problems.append(f"{name}, {case.name}: {progress}")
            print(f"{name}, {case.name}: {progress}", file=sys.stderr, flush=True)
            save()
    print(tables.markdown(measured, saved.get("imports")))
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
