"""Every public function is documented in full, and its examples run."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import vae_eval as ve

PARTS = ["tl", "pp", "pl", "get", "datasets", "metrics", "models", "protocol", "results"]
PUBLIC = {f"{part}.{name}": getattr(getattr(ve, part), name) for part in PARTS for name in getattr(ve, part).__all__}
PUBLIC |= {f"models.CVAE.{name}": getattr(ve.models.CVAE, name) for name in ("train", "predict", "save", "load")}
PUBLIC["report"] = ve.report
FUNCTIONS = [name for name, value in PUBLIC.items() if not inspect.isclass(value)]


def sections(function):
    """Split a numpydoc docstring into its sections, by heading."""
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(function), flags=re.MULTILINE)
    return {heading: text.strip() for heading, text in zip(parts[::2], parts[1::2], strict=True)}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_parameters_and_returns_are_documented(name):
    documented, signature = sections(PUBLIC[name]), inspect.signature(PUBLIC[name])
    described = re.findall(r"^(\S.*)\n +\S", documented.get("Parameters", ""), flags=re.MULTILINE)
    parameters = [parameter.lstrip("*") for line in described for parameter in line.split(", ")]
    assert sorted(parameters) == sorted(set(signature.parameters) - {"self"})
    if signature.return_annotation not in (None, "None"):
        assert documented.get("Returns")
    if name.startswith("metrics."):
        assert documented.get("References")


@pytest.fixture(scope="module")
def namespace():
    """The names that the first code block of the API page defines."""
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    return names


@pytest.mark.parametrize("name", [name for name in PUBLIC if name in FUNCTIONS or ">>>" in PUBLIC[name].__doc__])
def test_the_examples_run(name, namespace, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"np": namespace["np"], "ve": ve}
    if not name.startswith("metrics."):
        names |= {key: namespace[key].copy() for key in ("adata", "mdata", "screen")} | {"model": namespace["model"]}
    examples = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), names, name, None, None)
    assert any(name.rpartition(".")[2] in example.source for example in examples.examples)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    assert not runner.run(examples).failed
