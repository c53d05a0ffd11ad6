import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import anndata
import pytest
import typer

import vae_eval as ve
from vae_eval.cli import exits
from vae_eval.cli.commands import app


def record(name="out.json"):
    return json.loads(Path(name).read_text(encoding="utf-8"))


def test_demo_prints_a_sound_and_a_collapsed_verdict_and_nothing_else(tmp_path):
    pytest.importorskip("scvi")
    done = subprocess.run([sys.executable, "-m", "vae_eval.cli", "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    sound, collapsed = done.stdout.split("A collapsed model")
    assert sound.lstrip().startswith("A sound model")
    assert ("Verdict: PASS" in sound or "Verdict: TIE" in sound) and "Red flag" not in sound
    assert "Verdict: FAIL" in collapsed and "Red flag: posterior_collapse" in collapsed
    assert len(done.stderr.splitlines()) == 1 and not list(tmp_path.iterdir())


def test_demo_names_the_missing_extra(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "scvi", None)
    code, _, err = command("demo")
    assert code == 2 and "vae-eval[scvi]" in err and "Traceback" not in err


@pytest.mark.parametrize(
    ("options", "status", "code"),
    [([], "pass", 0), (["--threshold", "latent_used=1000"], "fail", 1), (["--preset", "smoke"], "inconclusive", 3)],
)
def test_the_exit_code_follows_the_verdict(command, data, cvae, options, status, code):
    outcome = command("gates", data, "--model", cvae, "-o", "out.json", *options)
    assert (outcome.code, record()["status"]) == (code, status)
    assert outcome.out.startswith(f"Verdict: {status.upper()}")


def test_a_crash_is_not_mistaken_for_a_verdict(command, data, monkeypatch):
    monkeypatch.setattr(ve.tl, "probe", lambda *_, **__: 1 / 0)
    code, _, err = command("probe", data, "--use-rep", "noise")
    assert code == 4 and "ZeroDivisionError" in err


def test_run_does_what_its_documented_python_does(command, data):
    adata = anndata.read_h5ad(data)
    del adata.obs["split"]
    adata.write_h5ad("in.h5ad")
    keys = ["--batch-key", "batch", "--label-key", "cell_type", "--preset", "smoke", "--no-stop-early"]
    command("run", "in.h5ad", *keys, "--epochs", 2, "--save-model", "kept", "-o", "out.h5ad")
    ve.pp.split(adata, stratify="cell_type")
    model = ve.models.CVAE.train(adata[:, ve.pp.variable_genes(adata)].copy(), batch_key="batch", epochs=2)
    verdict = ve.tl.gates(adata, model, batch_key="batch", label_key="cell_type", preset="smoke", stop_early=False)
    assert ve.get.result(anndata.read_h5ad("out.h5ad")) == verdict
    assert ve.models.load("kept").fingerprint() == model.fingerprint()
    assert command("report", "out.h5ad", "-o", "out.json")[:2] == (0, f"{verdict!r}\n")
    assert record()["summary"] == verdict.summary


@pytest.mark.parametrize("tool", ["probe", "scib"])
def test_embedding_commands_give_the_tools_scores(command, data, tool):
    assert command(tool, data, "--use-rep", "noise", "--seed", 3, "-o", "out.json").code == 0
    expected = getattr(ve.tl, tool)(anndata.read_h5ad(data), use_rep="noise", rng=3).scores.dropna()
    assert {name: record()["scores"][name] for name in expected.index} == pytest.approx(expected.to_dict())


@pytest.mark.parametrize(("tool", "use_rep"), [("scib", "noise"), ("align", "X_latent")])
def test_exact_scores_every_cell_past_the_size_for_a_sample(command, data, tool, use_rep, monkeypatch):
    if tool == "align":
        ve.datasets.simulate_multimodal(400).write(data := "in.h5mu")
    monkeypatch.setattr("vae_eval.metrics.stats.sampling.EXACT_BY_DEFAULT", 100)
    monkeypatch.setattr("vae_eval.metrics.stats.sampling._SCORED", 100)
    for flags in ([], ["--exact"]):
        assert command(tool, data, "--use-rep", use_rep, *flags, "-o", "out.json", "--overwrite").code == 0
        assert any("sample" in key for key in record()["notes"]) == (not flags)


def test_align_reads_and_writes_h5mu(command):
    import mudata

    mdata = ve.datasets.simulate_multimodal(200)
    mdata.write("in.h5mu")
    assert command("align", "in.h5mu", "--use-rep", "X_latent", "-o", "out.h5mu").code == 0
    stored = ve.get.result(mudata.read_h5mu("out.h5mu"))
    assert stored.scores["foscttm"] == ve.tl.align(mdata, use_rep="X_latent").scores["foscttm"]


def test_one_modality_is_named_after_its_file(command):
    mdata = ve.datasets.simulate_multimodal(200)
    mdata.write("in.h5mu")
    assert os.path.join("in.h5mu", "rna") in command("run", "in.h5mu").err
    assert "Did you mean 'rna'" in command("run", "in.h5mu/RNA").err
    assert command("probe", "in.h5mu/protein", "--use-rep", "X_latent", "-o", "out.h5ad").code == 0
    assert anndata.read_h5ad("out.h5ad").shape == mdata["protein"].shape


@pytest.fixture
def screen(command):
    adata = ve.datasets.simulate_screen(n_singles=12, n_doubles=40, n_genes=100, n_cells=50, n_controls=300)
    adata.write_h5ad("screen.h5ad")
    return adata


def test_perturb_passes_true_shifts_and_fails_reversed_ones(command, screen):
    shifts = screen.varm["shifts"].T
    shifts = shifts[shifts.index.str.contains("+", regex=False)].iloc[:15]
    for sign, code in ((1, 0), (-1, 1)):
        (sign * shifts).to_csv("shifts.csv")
        outcome = command("perturb", "screen.h5ad", "--perturbation-key", "perturbation", "--predictions", "shifts.csv")
        assert outcome.code == code, outcome


def test_compare_ranks_files_and_writes_a_page(command, screen):
    ve.pp.hold_out_perturbations(screen, perturbation_key="perturbation", scheme="doubles")
    screen.write_h5ad("split.h5ad")
    shifts = screen.varm["shifts"].T
    shifts.to_parquet("true.parquet")
    (shifts / 3).to_csv("small.csv.gz")
    files = ["--predictions", "true=true.parquet", "--predictions", "small.csv.gz"]
    outcome = command("compare", "split.h5ad", "--perturbation-key", "perturbation", *files, "-o", "out.html")
    assert (
        outcome.code == 0 and "'true' is best" in outcome.out and "baseline: no change" in Path("out.html").read_text()
    )
    assert (
        command("compare", "split.h5ad", "--perturbation-key", "perturbation", *files, "-o", "true.parquet").code == 2
    )


def test_every_argument_that_an_error_names_is_an_option(command):
    sources = [*Path(ve.__file__).parent.glob("evaluate/perturbation/**/*.py")]
    sources += [
        Path(ve.__file__).parent / name
        for name in ("data/perturbations.py", "data/guides.py", "evaluate/setup/conditions.py")
    ]
    texts = [
        node.value
        for path in sources
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant)
    ]
    named = {name for text in texts for name in re.findall(r"\b(\w+)=", str(text))} - {
        "extrapolates"
    }  # for wrapped models
    assert len(named) > 8
    for name in ("perturb", "compare"):
        options = {
            option for parameter in typer.main.get_command(app).commands[name].params for option in parameter.opts
        }
        assert {exits._with_options(f"{argument}=").rstrip("=") for argument in named} <= options


def test_run_holds_out_conditions_and_judges_their_responses(command, screen):
    options = ["--perturbation-key", "perturbation", "--scheme", "doubles", "--epochs", 1, "--no-stop-early"]
    command("run", "screen.h5ad", *options, "--preset", "smoke", "-o", "out.json")
    rows = record()["parts"]["perturb_response"]["tables"]["per_perturbation"]
    assert sum(row["held_out"] for row in rows) == 12


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("probe absent.h5ad --use-rep noise", "no file"),
        ("probe broken.h5ad --use-rep noise", "damaged"),
        ("probe table.csv --use-rep noise", ".h5ad"),
        ("probe DATA", "--use-rep"),
        ("probe DATA --use-rep use_rep", "'use_rep' is not"),
        ("probe DATA --use-rep nois", "Did you mean 'noise'"),
        ("probe DATA --use-rep noise -o out.pdf", ".html"),
        ("probe DATA --use-rep noise -o out.h5mu", ".h5ad"),
        ("probe DATA --use-rep noise -o absent/out.json", "folder"),
        ("gates DATA", "--model"),
        ("gates DATA --model .", "no saved model"),
        ("run DATA --label-key celltype", "Did you mean 'cell_type'"),
        ("run DATA --preset quick", "smoke"),
        ("run DATA --threshold generalisation", "NAME=VALUE"),
        ("run DATA --threshold generalization=0.3", "Did you mean 'generalisation'"),
        ("run DATA --save-model table.csv --overwrite", "folder"),
        ("run DATA --scheme doubles", "pass --perturbation-key"),
        ("perturb DATA --perturbation-key batch", "--predictions"),
        ("perturb DATA", "--perturbation-key"),
        ("compare DATA", "--predictions"),
        ("report DATA -o out.html", "no results"),
    ],
)
def test_a_mistake_gives_a_message_and_no_output(command, data, arguments, words):
    Path("broken.h5ad").write_bytes(data.read_bytes()[:5000])
    Path("table.csv").write_text("a,b")
    code, out, err = command(*(data if word == "DATA" else word for word in arguments.split()))
    assert (code, out) == (2, "") and words in err and "Traceback" not in err
    assert sorted(os.listdir()) == ["broken.h5ad", "table.csv"]


def test_inputs_are_never_written_to(command, data, cvae):
    before = data.read_bytes()
    Path("link.h5ad").symlink_to(data)
    for output in (data, "link.h5ad", cvae / "cvae.json", cvae / "new.html"):
        code, _, err = command("gates", data, "--model", cvae, "-o", output, "--overwrite")
        assert code == 2 and "would change the input" in err
    assert command("probe", data, "--model", cvae, "-o", "copy.h5ad").code == 0
    assert data.read_bytes() == before


def test_a_file_is_replaced_only_when_told_to(command, data):
    Path("out.json").write_text("mine")
    arguments = ["probe", data, "--use-rep", "noise", "-o", "out.json"]
    code, _, err = command(*arguments)
    assert code == 2 and "--overwrite" in err and Path("out.json").read_text() == "mine"
    assert command(*arguments, "--overwrite").code == 0 and record()["tool"] == "probe"


def test_a_failed_write_leaves_every_output_as_it_was(command, data, monkeypatch):
    def fill_the_disk(_, path):
        Path(path).write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(anndata.AnnData, "write", fill_the_disk)
    Path("out.h5ad").write_text("mine")
    code, _, err = command("probe", data, "--use-rep", "noise", "-o", "out.json", "-o", "out.h5ad", "--overwrite")
    assert code == 2 and "No space" in err
    assert os.listdir() == ["out.h5ad"] and Path("out.h5ad").read_text() == "mine"


@pytest.mark.skipif(os.name == "nt", reason="Windows reports a closed pipe differently")
def test_a_closed_pipe_changes_neither_the_exit_code_nor_the_outputs(data, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    arguments = [sys.executable, "-m", "vae_eval.cli", "probe", data, "--use-rep", "noise", "-o", "out.json"]
    codes = [subprocess.run(arguments, cwd=tmp_path, stdout=writing, stderr=writing).returncode for _ in range(2)]
    os.close(writing)
    assert codes == [0, 2] and record(tmp_path / "out.json")["tool"] == "probe"  # the second run finds the file


def test_the_data_saved_beside_a_model_file_are_an_input(command, data):
    Path("run1_model.pt").touch()
    Path("run1_adata.h5ad").write_text("mine")
    code, _, err = command("gates", data, "--model", "run1_model.pt", "-o", "run1_adata.h5ad", "--overwrite")
    assert code == 2 and "would change the input" in err


def test_a_file_that_appears_during_the_run_is_not_replaced(command, data, monkeypatch):
    probe = ve.tl.probe
    monkeypatch.setattr(ve.tl, "probe", lambda *a, **k: Path("out.json").write_text("theirs") and probe(*a, **k))
    code, _, err = command("probe", data, "--use-rep", "noise", "-o", "out.json")
    assert code == 2 and "--overwrite" in err and Path("out.json").read_text() == "theirs"


def test_a_model_is_drafted_inside_a_folder_that_exists(command, data, monkeypatch):
    save, drafts = ve.models.CVAE.save, []
    monkeypatch.setattr(ve.models.CVAE, "save", lambda model, folder: drafts.append(folder) or save(model, folder))
    Path("mounted").mkdir()
    command("run", data, "--epochs", 1, "--preset", "smoke", "--save-model", "mounted")
    assert drafts[0].resolve().is_relative_to(Path("mounted").resolve())
    assert sorted(os.listdir("mounted")) == ["cvae.json", "weights.safetensors"]
