import re
from pathlib import Path

import torch

import vae_eval as ve

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "wrap.md"


def test_the_example_runs_and_the_trained_model_aligns():
    names = {}
    with torch.random.fork_rng():
        for example in re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
            exec(example, names)
    assert names["aligned"].scores["prediction_skill"] > 0
    checks = ve.tl.gates(names["mdata"], names["model"], stop_early=False).checks.set_index("check")
    assert checks.loc["alignment", "status"] == "pass"
    assert checks.index.str.contains(r"\[rna\]").any() and checks.index.str.contains(r"\[protein\]").any()
