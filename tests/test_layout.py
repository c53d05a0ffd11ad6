import graphlib
from pathlib import Path

import pytest

import vae_eval as ve


def test_no_module_imports_itself_in_a_cycle():
    grimp = pytest.importorskip("grimp")
    graph = grimp.build_graph("vae_eval", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


def test_folders_stay_small_enough_to_survey():
    folders = [init.parent for init in Path(ve.__file__).parent.rglob("__init__.py")]
    assert {folder.name for folder in folders if len(list(folder.glob("*.py*"))) > 16} <= {"tl", "pl"}
