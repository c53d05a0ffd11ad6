import re
from pathlib import Path

import pytest

from vae_eval._docs import doc_params

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
EXECUTED = sorted([*ROOT.glob("docs/questions/*.md"), *ROOT.glob("docs/tutorials/*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def statuses(printed):
    """Pick the verdict and the status of each use from a print. Its digits vary by machine."""
    return re.findall(r"^Verdict: \w+|^  \w+(?: \w+)?  +(?:fit|limited|unfit|untested)\b", printed, re.MULTILINE)


def test_the_readme_example_gives_the_verdict_that_it_shows(tmp_path, monkeypatch, capsys):
    scvi = pytest.importorskip("scvi")
    monkeypatch.setattr(scvi.settings, "_seed", scvi.settings.seed)
    monkeypatch.chdir(tmp_path)
    exec(blocks(README, "python")[0], {})
    shown = statuses(blocks(README, "text")[0])
    assert len(shown) == 5 and statuses(capsys.readouterr().out) == shown
    assert "TIE" in (tmp_path / "verdict.html").read_text(encoding="utf-8")


def test_the_files_that_the_readme_links_to_exist():
    targets = re.findall(r"\]\(([^)#]+)", README.read_text(encoding="utf-8"))
    assert targets and [target for target in targets if not (ROOT / target).exists()] == []


@pytest.mark.parametrize("page", EXECUTED, ids=lambda page: page.stem)
def test_an_executed_page_keeps_its_output_and_figure(page):
    printed = blocks(page, "text")
    figures = re.findall(r"^!\[.+\]\((.+)\)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    assert printed and all(printed)
    assert figures and all((page.parent / figure).exists() for figure in figures)


def test_shared_parts_line_up_with_the_docstring():
    @doc_params(k="k\n    Number of neighbours.\n", rng="\n    rng\n        Seed.\n    ")
    def metric():
        """Summary.

        Parameters
        ----------
        {k}
        {rng}
        {{braces}}
        """

    expected = "Summary.\n\nParameters\n----------\nk\n    Number of neighbours.\nrng\n    Seed.\n{braces}"
    assert metric.__doc__ == expected
