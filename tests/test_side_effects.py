"""A tool changes nothing but `uns["vae_eval"]` and its documented columns, and that only when it succeeds."""

import contextlib
import copy
import math
import random
import sys
import threading
import traceback
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scvi
import torch
from scipy import sparse

import vae_eval as ve

PACKAGE = str(Path(ve.__file__).parent)
SCREEN = {
    "perturbation_key": "batch",
    "control": "batch_0",
    "groupby": "cell_type",
    "held_out": [("batch_1", "type_0")],
}
TOOLS = {
    "gates": lambda data, model: ve.tl.gates(data, model, preset="smoke", stop_early=False),
    "intrinsic": lambda data, model: ve.tl.intrinsic(data, model, n_importance_samples=4),
    "probe": lambda data, model: ve.tl.probe(data, model, label_key="cell_type"),
    "cluster": lambda data, model: ve.tl.cluster(data, model, label_key="cell_type"),
    "mixing": lambda data, model: ve.tl.mixing(data, model, k=20),
    "scib": ve.tl.scib,
    "molecules": ve.tl.molecules,
    "differential": ve.tl.differential,
    "misfit": ve.tl.misfit,
    "compare": lambda data, model: ve.tl.compare(data, {"model": model, "stored": "X_true"}, label_key="cell_type"),
    "perturb_response": lambda data, model: ve.tl.perturb_response(data, model, **SCREEN),
    "mapping": lambda data, model: ve.tl.mapping(data, model, query_key="batch", query="batch_1"),
    "align": ve.tl.align,
}
CALLS = [
    *(("scvi", tool) for tool in TOOLS if tool != "align"),
    *((family, "gates") for family in ("scanvi", "peakvi", "unknown", "wrapped", "cvae", "totalvi", "multivi")),
    *(("cvae", "perturb_response"), ("totalvi", "align"), ("multivi", "align")),
]


class OwnModule(scvi.module.VAE):
    def inference(self, *args, **kwargs):
        self.scratch = np.random.rand() + random.random()
        return super().inference(*args, **kwargs)


class Unknown(scvi.model.SCVI):
    _module_cls = OwnModule


def wrapped(adata):
    """A model whose functions draw from every global generator, and whose module is not declared."""
    net = torch.nn.ModuleList([torch.nn.Linear(40, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 40)])

    def encode(x, covariates):
        np.random.rand(), random.random()  # draws that must leave no trace
        return torch.distributions.Normal(net[1](net[0](x.log1p_())), 0.5)

    def decode(z, covariates, library):
        return torch.distributions.Poisson(net[2](z).softmax(dim=1) * library)

    return ve.models.wrap(encode, decode, var_names=adata.var_names, train_cells=adata.obs_names[:150]), net


def trained(family):
    """Return data, a model, and its torch module."""
    options = {}
    if family in ("totalvi", "multivi"):
        other = "protein" if family == "totalvi" else "atac"
        data = ve.datasets.simulate_multimodal(200, modalities=("rna", other), n_cell_types=3)
        kind = scvi.model.TOTALVI if family == "totalvi" else scvi.model.MULTIVI
        kind.setup_mudata(data, modalities={"rna_layer": "rna", f"{other}_layer": other})
    else:
        data = ve.datasets.simulate_counts(300, 40, n_types=3, n_batches=2, type_effect=1)
        data.obsm["X_true"] = np.random.default_rng(0).normal(size=(300, 3))
        data.obs["given"] = data.obs["cell_type"].astype(str).where(np.arange(300) < 100, "hidden")
        unseen = (data.obs["batch"] == "batch_1") & (data.obs["cell_type"] == "type_0")
        data.obs["split"] = np.where(unseen, "ood", np.where(np.arange(300) % 4, "train", "test"))
        if family == "wrapped":
            return data, *wrapped(data)
        if family == "cvae":
            model = ve.models.CVAE.train(data, perturbation_key="batch", control="batch_0", epochs=2)
            return data, model, model.module
        kind = {"scvi": scvi.model.SCVI, "scanvi": scvi.model.SCANVI, "peakvi": scvi.model.PEAKVI}.get(family, Unknown)
        kind.setup_anndata(data, *(("given", "hidden") if family == "scanvi" else ()), batch_key="batch")
        rows = [np.flatnonzero(data.obs["split"] == role) for role in ("train", "test", "ood")]
        options = {"datasplitter_kwargs": {"external_indexing": rows}}
    model = kind(data)
    model.train(max_epochs=2, accelerator="cpu", enable_progress_bar=False, **options)
    return data, model, model.module


@pytest.fixture(scope="module")
def cache():
    return {}


@pytest.fixture
def subject(family, cache):
    """Data that the model has never been given, and the model in a mixture of modes."""
    if family not in cache:
        cache[family] = trained(family)
    own, model, module = cache[family]
    module.train()
    next(module.children()).eval()
    data = own.copy()
    data.uns.clear()
    data.uns["mine"] = {"kept": 1}
    return data, own, model, module


def frozen(value):
    """Reduce a value to something that compares equal only to the same content, in the same order and type."""
    if hasattr(value, "obs_names"):
        slots = ("mod",) if hasattr(value, "mod") else ("X", "layers")
        return {
            name: frozen(getattr(value, name))
            for name in (*slots, "obs", "var", "obsm", "varm", "obsp", "uns", "is_view")
        }
    if isinstance(value, pd.DataFrame):
        return value.to_csv(), repr(list(value.dtypes))
    if isinstance(value, Mapping):
        return [(key, frozen(item)) for key, item in value.items()]
    if sparse.issparse(value):
        return value.format, frozen(value.data), frozen(value.indices), frozen(value.indptr)
    if isinstance(value, torch.Tensor):
        return frozen(value.detach().numpy()), value.requires_grad, None if value.grad is None else frozen(value.grad)
    if isinstance(value, np.ndarray):
        return (
            value.dtype.str,
            value.shape,
            value.flags.writeable,
            value.tolist() if value.dtype == object else value.tobytes(),
        )
    return [frozen(item) for item in value] if isinstance(value, tuple | list) else copy.deepcopy(value)


def state(data, own, model, module):
    found = {
        "data": frozen(data),
        "the model's data": frozen(own),
        "weights": frozen(module.state_dict(keep_vars=True)),
        "modules": [
            (part.training, {k: id(v) for k, v in vars(part).items()}, len(part._forward_pre_hooks))
            for part in module.modules()
        ],
        "torch": (frozen(torch.get_rng_state()), torch.is_grad_enabled(), torch.get_num_threads()),
        "hooks": len(torch.nn.modules.module._global_forward_pre_hooks),
        "numpy": (frozen(np.random.get_state()), np.geterr()),
        "random": random.getstate(),
    }
    if isinstance(model, scvi.model.base.BaseModelClass):
        found["attributes"] = {name: id(value) for name, value in vars(model).items()}
        found["record"] = frozen([model.registry_, model.history_, model.train_indices_, model.validation_indices_])
        found["stores"] = (
            list(model._setup_adata_manager_store),
            [(k, list(v)) for k, v in model._per_instance_manager_store.items()],
        )
    return found


def changes(before, subject):
    return [name for name, value in state(*subject).items() if value != before[name]]


@contextlib.contextmanager
def counting_calls(interrupt_at=math.inf):
    """Count our calls in all threads, and press Ctrl-C in the main one. Generators and clean-up are spared."""
    count, previous, main = [0], (sys.getprofile(), threading.getprofile()), threading.get_ident()

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE) and not frame.f_code.co_flags & 0x20:
            count[0] += 1
            if count[0] >= interrupt_at and threading.get_ident() == main and not is_cleaning_up(frame):
                raise KeyboardInterrupt  # which also ends the watch in this thread

    threading.setprofile(watch)
    sys.setprofile(watch)
    try:
        yield count
    finally:
        sys.setprofile(previous[0])
        threading.setprofile(previous[1])


def is_cleaning_up(frame):
    return any(each.f_code.co_name == "__exit__" for each, _ in traceback.walk_stack(frame))


def test_every_tool_is_covered():
    assert set(TOOLS) == set(ve.tl.__all__)


@pytest.mark.parametrize(("family", "tool"), CALLS)
def test_only_the_result_is_written_and_only_on_success(subject, tool):
    data, _, model, _ = subject
    before = state(*subject)
    TOOLS[tool](data, model)
    assert list(data.uns.pop("vae_eval")) == [tool]
    if tool in ("mixing", "mapping"):  # documented columns
        data.obs = data.obs.loc[:, ~data.obs.columns.str.startswith(f"{tool}_")]
    if tool == "misfit":
        del data.obs["misfit"]
    assert changes(before, subject) == []

    with counting_calls() as total:
        TOOLS[tool](data, model)
    before = state(*subject)  # now with a result that must survive
    for share in (0.05, 0.2, 0.4, 0.6, 0.8):
        with pytest.raises(KeyboardInterrupt), counting_calls(int(share * total[0])):
            TOOLS[tool](data, model)
        assert changes(before, subject) == [], share


@pytest.mark.parametrize(("family", "tool"), CALLS)
@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_failure_inside_the_model_changes_nothing(subject, tool, error):
    data, _, model, module = subject

    def fail(*_):
        torch.rand(1)
        raise error

    with contextlib.ExitStack() as hooks:
        for part in module.modules():
            if isinstance(part, torch.nn.Linear):
                hooks.enter_context(part.register_forward_hook(fail))
        before = state(*subject)
        with pytest.raises(error):
            TOOLS[tool](data, model)
        assert changes(before, subject) == []


@pytest.mark.parametrize(("family", "tool"), [call for call in CALLS if call[0] == "scvi"])
def test_refused_data_change_nothing(subject, tool):
    data, _, model, _ = subject
    data.X = data.X.log1p()
    before = state(*subject)
    with pytest.raises(ValueError, match="counts"):
        TOOLS[tool](data, model)
    assert changes(before, subject) == []


@pytest.mark.parametrize("family", ["scvi", "unknown"])
def test_a_views_parent_is_untouched(subject):
    data, _, model, _ = subject
    TOOLS["probe"](data, model)
    before = state(*subject)
    TOOLS["gates"](data[:250], model)
    assert changes(before, subject) == []
