"""A write that is stopped or fails leaves the old file, and nothing else."""

import os
import signal
import subprocess
import sys

import anndata
import numpy as np
import pytest

import vae_eval as ve
from vae_eval.results import Result, store

pytestmark = pytest.mark.skipif(os.name == "nt", reason="these signals, limits and modes are those of POSIX")

SIGNAL_IN_A_DESTRUCTOR = """
import anndata, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
class Closing:
    def __del__(self):
        signal.raise_signal({})
write = anndata.AnnData.write
anndata.AnnData.write = lambda *arguments: (write(*arguments), bool(Closing()))
"""
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"


@pytest.fixture
def stored(tmp_path):
    adata = anndata.AnnData(np.ones((5, 5)), uns={f"table_{i}": np.arange(1000) for i in range(30)})
    store.write(adata, Result("probe"))
    adata.write_h5ad(tmp_path / "in.h5ad")
    return adata


@pytest.mark.parametrize(
    ("trouble", "code", "message"),
    [
        (SIGNAL_IN_A_DESTRUCTOR.format("signal.SIGINT"), 130, ""),
        (SIGNAL_IN_A_DESTRUCTOR.format("signal.SIGTERM"), -signal.SIGTERM, ""),
        (FULL_DISK, 2, "Error: 'out.h5ad' could not be written (File too large), and is left as it was."),
    ],
    ids=["ctrl-c", "sigterm", "full disk"],
)
def test_the_old_files_are_kept_and_no_draft_is_left(stored, tmp_path, trouble, code, message):
    for name in ("out.json", "out.h5ad"):
        (tmp_path / name).write_text("mine")
    program = [sys.executable, "-B", "-c", f"{trouble}\nfrom vae_eval.cli import main; main()"]
    arguments = ["report", "in.h5ad", "-o", "out.json", "-o", "out.h5ad", "--overwrite"]
    done = subprocess.run([*program, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == code and done.stderr.startswith(message) and done.stderr.count("\n") == bool(message)
    assert sorted(os.listdir(tmp_path)) == ["in.h5ad", "out.h5ad", "out.json"]
    assert (tmp_path / "out.json").read_text() == (tmp_path / "out.h5ad").read_text() == "mine"


def test_a_replaced_file_keeps_its_mode_and_is_new(stored, tmp_path, command, cvae):
    modes = {"out.json": 0o600, "out.h5ad": 0o640, "report.json": 0o664, "cvae.json": 0o600}
    for name, mode in modes.items():
        (tmp_path / name).touch()
        os.chmod(name, mode)
        os.utime(name, (0, 0))
    handler = signal.getsignal(signal.SIGTERM)
    assert command("report", "in.h5ad", "-o", "out.json", "-o", "out.h5ad", "--overwrite").code == 0
    ve.report(stored, "report.json")
    ve.models.load(cvae).save(".")
    for name, mode in modes.items():
        found = os.stat(name)
        assert found.st_mode & 0o777 == mode and found.st_size and found.st_mtime > 0
    assert signal.getsignal(signal.SIGTERM) == handler
