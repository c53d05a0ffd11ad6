"""Models that are not on the CPU. No accelerator is needed: a stand-in enforces the rules of one."""

import numpy as np
import pytest
import scvi
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

import vae_eval as ve
from vae_eval.models.likelihood import Counts

pytestmark = pytest.mark.filterwarnings("ignore")

DEVICE = torch.device("mps")


class Away(torch.Tensor):
    """A tensor that claims to be on `DEVICE`."""

    __torch_function__ = torch._C._disabled_torch_function_impl


class AwayParameter(Away, torch.nn.Parameter):
    """The same, for weights that are trained."""


class Accelerator(TorchFunctionMode):
    """Compute on the CPU, but refuse what Apple's GPU would: mixed devices, NumPy, and float64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        away = any(isinstance(tensor, Away) for tensor in tensors)
        if name == "__get__" and function.__self__.__name__ == "device" and away:
            return DEVICE
        if name in ("numpy", "__array__") and away:
            raise TypeError("can't convert mps tensor to numpy")
        places = [a for a in (*args[1:], kwargs.get("device")) if isinstance(a, torch.device | str | torch.Tensor)]
        if name == "cpu":
            away = False
        elif name == "to" or (kwargs.get("device") is not None and not name.startswith("_")):
            if places:
                place = places[0] if name == "to" else kwargs["device"]
                away = isinstance(place, Away) if isinstance(place, torch.Tensor) else str(place) == "mps"
            args, kwargs = tree_map(
                lambda a: "cpu" if isinstance(a, torch.device) and a == DEVICE else a, (args, kwargs)
            )
        elif away:
            # Indices may come from the CPU, and so may scalars.
            operands = tensors[:1] if name in ("__getitem__", "expand_as") else tensors
            if any(tensor.ndim and not isinstance(tensor, Away) for tensor in operands):
                raise RuntimeError(f"{name} got tensors on two devices")

        def placed(tensor):
            if not isinstance(tensor, torch.Tensor) or isinstance(tensor, Away) == away:
                return tensor
            if away and tensor.dtype == torch.float64:
                raise TypeError("mps has no float64")
            return tensor.as_subclass(Away if away else torch.Tensor)

        found = function(*args, **kwargs)
        return tree_map(placed, found) if away or name in ("cpu", "to") else found


def move(module):
    for part in module.modules():
        for store in (part._parameters, part._buffers):
            store.update({name: t.detach().as_subclass(Away) for name, t in store.items() if t is not None})


@pytest.fixture
def accelerator(monkeypatch):
    seeds = []
    monkeypatch.setattr(ve.settings, "n_threads", 1)  # the stand-in holds for one thread only
    monkeypatch.setattr(torch.mps, "manual_seed", seeds.append)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda device: None)
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, device: None)

    def compare(call, module):
        expected = call()
        move(module)
        with Accelerator():
            found = call()
        # The stand-in draws from the CPU's generator, so only rounding may differ.
        np.testing.assert_allclose(found.scores, expected.scores, rtol=2e-3, atol=2e-3)
        assert seeds

    return compare


def test_the_stand_in_refuses_what_a_device_would():
    with Accelerator():
        there = torch.ones(3).to(DEVICE) + torch.zeros(3, device=DEVICE)
        assert there.device == DEVICE and there.cpu().double().numpy().sum() == 3
        for mistake in (lambda: there + torch.ones(3), there.numpy, there.double, lambda: torch.ones(3)[there > 0]):
            with pytest.raises((RuntimeError, TypeError)):
                mistake()


@given(
    st.sampled_from(["poisson", "gene", "table", "row"]),
    st.sampled_from([0.01, 3, 1e5]),
    st.sampled_from([1, 7]),
    st.sampled_from([30, 100, 2**23]),
    st.lists(st.booleans(), min_size=3, max_size=3),
)
def test_torch_scores_counts_as_the_kernel_does(dispersion, size, n_samples, tile, choices):
    lazy, softmax, inflated = choices
    with torch.random.fork_rng([]), torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("vae_eval.models.likelihood._DEVICE_TILE_VALUES", tile)
        torch.manual_seed(0)
        n_rows, head = 5 * n_samples, torch.nn.Linear(10, 10) if lazy else None
        counts = torch.poisson(torch.randn(5, 10).mul(3).exp())
        shape = {"gene": (10,), "table": (3, 10), "row": (n_rows, 10)}.get(dispersion)
        likelihood = Counts(
            3 * torch.randn(n_rows, 10),
            head,
            counts.sum(1, keepdim=True).repeat_interleave(n_samples, 0) if softmax else None,
            shape and size * torch.randn(shape).exp(),
            torch.randint(3, (5, 1)).repeat_interleave(n_samples, 0) if dispersion == "table" else None,
            *((10 * torch.randn(n_rows, 10), head) if inflated else ()),
        )
        found, expected = likelihood.log_prob_in_torch(counts), likelihood.log_prob(counts)
    # Both round each log mean to single precision, and then multiply it by the count.
    assert ((found - expected).abs() <= 1e-5 * (expected.abs() + counts.sum(1, keepdim=True))).all()


def test_the_cvae_on_a_device(screen, accelerator):
    model = ve.models.CVAE.train(screen, perturbation_key="perturbation", epochs=1)
    accelerator(
        lambda: ve.tl.gates(screen, model, perturbation_key="perturbation", preset="smoke", stop_early=False),
        model.module,
    )


def test_the_cvae_trains_on_a_device(screen, accelerator, monkeypatch):
    def train(**where):
        return ve.models.CVAE.train(screen, perturbation_key="perturbation", epochs=1, **where)

    def moved(module, device):
        for tensor in [*module.parameters(), *module.buffers()] if device == DEVICE else ():
            tensor.__class__ = AwayParameter if isinstance(tensor, torch.nn.Parameter) else Away

    monkeypatch.setattr("vae_eval.models.cvae.training._TRIAL_CELLS", ())  # the stand-in cannot be copied
    expected = train()
    monkeypatch.setattr(torch.nn.Module, "to", moved)
    with Accelerator():
        model = train(device=DEVICE)
        assert model.placement["device"] == DEVICE and model.predict(screen, n_cells=5).X.sum() > 0
    np.testing.assert_allclose(model.training.history, expected.training.history, rtol=1e-3)
    with pytest.raises(ValueError, match="cannot compute on the device 'gpu'"):
        train(device="gpu")


def test_a_wrapped_model_on_a_device(atlas, accelerator):
    adata, net = atlas.adata[:200].copy(), torch.nn.ModuleList([torch.nn.Linear(60, 2), torch.nn.Linear(2, 60)])
    adata.obs["age"] = np.linspace(0, 1, 200)
    model = ve.models.wrap(
        lambda x, given: torch.distributions.Normal(net[0](x.log1p()) + given["age"][:, None], 0.5),
        lambda z, _, library: torch.distributions.Poisson(net[1](z).softmax(dim=1) * library),
        var_names=adata.var_names,
        covariates=["age"],
        module=net,
    )
    accelerator(lambda: ve.models.check(model, adata) or ve.tl.intrinsic(adata, model, n_importance_samples=3), net)


@pytest.mark.parametrize(
    ("family", "setup", "options"),
    [
        ("SCVI", {}, {"use_observed_lib_size": False, "dispersion": "gene-batch", "latent_distribution": "ln"}),
        ("SCVI", {}, {"dispersion": "gene-cell"}),
        ("LinearSCVI", {}, {}),
        ("DRVI", {}, {}),
        ("SCANVI", {"labels_key": "cell_type", "unlabeled_category": "none"}, {}),
        ("CondSCVI", {"labels_key": "cell_type"}, {"prior": "mog"}),
        ("PEAKVI", {}, {}),
        ("TOTALVI", {"protein_expression_obsm_key": "proteins"}, {"empirical_protein_background_prior": False}),
        ("MULTIVI", {"modalities": {"rna_layer": "rna", "atac_layer": "atac", "protein_layer": "protein"}}, {}),
    ],
)
def test_scvi_tools_models_on_a_device(atlas, accelerator, family, setup, options):
    data, family = atlas.adata[:150].copy(), getattr(scvi.model, family, None) or getattr(scvi.external, family)
    data.obsm["proteins"] = (
        data.X[:, :5].toarray() * (data.obs["batch"] != data.obs["batch"].iloc[0]).to_numpy()[:, None]
    )
    if "modalities" in setup:
        import mudata

        parts = {"rna": slice(30), "atac": slice(30, 55), "protein": slice(55, 60)}
        obs, data = data.obs, mudata.MuData({name: data[:, genes].copy() for name, genes in parts.items()})
        data.obs["split"] = obs["split"]
        family.setup_mudata(data, **setup)
    else:
        family.setup_anndata(data, batch_key="batch", **setup)
    model = family(data, n_latent=3, **options)
    model.is_trained_ = True  # its first weights will do
    accelerator(lambda: ve.tl.intrinsic(data, model, n_importance_samples=3), model.module)
