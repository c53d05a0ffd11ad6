import json
import os
import subprocess
import sys
from pathlib import Path

import vae_eval as ve
from benchmarks.sweep import tables
from benchmarks.sweep.jobs import JOBS


def test_a_tiny_sweep_adds_to_saved_measurements(tmp_path):
    saved = tmp_path / "sweep.json"
    saved.write_text(
        json.dumps({"jobs": {"tl.probe": {"300": {"first": 9.5, "warm": None, "busy": 1, "megabytes": 1}}}})
    )
    options = ["--jobs", "pp.split", "metrics.ari", "--sizes", "300", "--json", str(saved)]
    printed = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.sweep", *options],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"VAE_EVAL_SWEEP_CACHE": str(tmp_path / "cache")},
        text=True,
    )
    measured = json.loads(saved.read_text())["jobs"]
    assert measured.keys() == {"tl.probe", "pp.split", "metrics.ari"}
    assert measured["pp.split"]["300"]["first"] > 0
    assert "| `pp.split` |" in printed and "| `tl.probe` | 9.5" in printed


def test_every_public_tool_and_plot_is_swept():
    assert {f"{part}.{name}" for part in ("tl", "pp", "pl") for name in getattr(ve, part).__all__} <= JOBS.keys()


def test_targets_are_marked():
    def marks(large):
        small = {"first": 1.5, "warm": 1, "busy": 1, "megabytes": 1}
        rows = {"2000": small, "20000": small | large | {"disagree": {}}}
        text = tables.markdown({"tl.gates": rows}, {"anndata": 1, "vae_eval": large["warm"] / 60})
        return text.count("met |"), text.count("MISSED |")

    assert marks({"first": 11.5, "warm": 11, "peer": 90}) == (4, 0)
    assert marks({"first": 14.5, "warm": 13, "peer": 90}) == (0, 4)
