import numpy as np
import pandas as pd
import pytest
import torch
from torch.distributions import NegativeBinomial, Normal, Poisson

import vae_eval as ve
from vae_eval.models.inputs import Inputs
from vae_eval.models.runtime import sharing

KEY = {"perturbation_key": "perturbation"}


def test_the_cvae_predicts_doubles_from_singles(screen, cvae, judge):
    verdict = judge(screen, model=cvae)
    assert verdict.status == "pass" and verdict.intervals["low"]["interaction_skill"] > 0.05
    assert verdict.checks.set_index("check")["status"]["held_out_conditions"] == "pass"
    assert judge(screen[::-1].copy(), model=cvae).scores["skill"] == pytest.approx(verdict.scores["skill"], abs=1e-4)


def test_the_cvae_predicts_singles_from_embeddings(simulate, judge):
    adata = simulate(n_singles=40, n_doubles=0)
    ve.pp.hold_out_perturbations(adata, scheme="singles", share=0.35, **KEY)
    assert judge(adata, model=ve.models.CVAE.train(adata, embeddings="embedding", epochs=4, **KEY)).status == "pass"
    seen = pd.DataFrame(adata.varm["embedding"], adata.var_names).drop(
        set(adata.obs["perturbation"][adata.obs["split"] == "ood"])
    )
    verdict = judge(adata, model=ve.models.CVAE.train(adata, embeddings=seen, epochs=1, **KEY))
    assert verdict.status == "inconclusive" and "no embedding" in verdict.notes["skill"]


def test_predicted_cells_are_judged_as_the_model_is(screen, cvae, judge, held_out):
    state, before = torch.get_rng_state(), screen.copy()
    cells = cvae.predict(screen, ["control", *held_out], n_cells=100)
    assert cells.shape == (1900, 120) and cells.obs_names.is_unique and (cells.X.data == cells.X.data.round()).all()
    assert set(screen.obs["perturbation"][cells.obs["control_cell"]]) == {"control"} and "split" not in cells.obs
    assert torch.equal(state, torch.get_rng_state()) and screen.obs.equals(before.obs)
    assert (cvae.predict(screen[::-1], ["control", *held_out], n_cells=100).X != cells.X).nnz == 0
    of_model, of_cells = judge(screen, model=cvae).scores, judge(screen, cells).scores
    assert of_cells["skill"] == pytest.approx(of_model["skill"], abs=0.1)
    assert of_cells["energy_distance"] == pytest.approx(of_model["energy_distance"], abs=0.15)
    means = cvae.predict(screen, held_out, n_cells=100, sample=False)
    assert judge(screen, means).scores["energy_distance"] > of_cells["energy_distance"] + 0.2
    assert cvae.predict(screen, n_cells=2).obs["perturbation"].nunique() == screen.obs["perturbation"].nunique()


def test_predict_refuses_what_it_cannot_decode(screen, cvae):
    perturbed = screen[screen.obs["perturbation"] != "control"].copy()
    for message, adata, options in [
        ("no embedding", screen, {"perturbations": "unknown"}),
        ("n_cells", screen, {"n_cells": 0}),
        ("control cells", perturbed, {}),
    ]:
        with pytest.raises(ValueError, match=message):
            cvae.predict(adata, **options)


def test_a_model_must_read_the_genes_that_respond(screen, judge):
    model = ve.models.CVAE.train(screen[:, :30].copy(), epochs=1, **KEY)
    assert judge(screen, model=model).checks.set_index("check")["status"]["genes_predicted"] == "inconclusive"
    assert "genes_predicted" not in set(judge(screen[:, :30].copy(), model=model).checks["check"])


def test_leaks_are_found_even_without_the_training_cells(screen, cvae, judge):
    for adata in (screen, screen[screen.obs["split"] != "train"].copy()):
        verdict = judge(adata, model=cvae, held_out=["G1"])
        assert verdict.status == "fail" and list(verdict.flags["flag"]) == ["leakage"]
        assert np.isnan(verdict.scores["skill"])


def test_training_is_seeded_and_leaves_no_trace(screen):
    screen = screen[:600].copy()
    states, before = (torch.get_rng_state(), np.random.get_state()[1].copy()), screen.copy()
    first, second, other = (ve.models.CVAE.train(screen, epochs=2, rng=seed, **KEY) for seed in (0, 0, 1))
    assert first.fingerprint() == second.fingerprint() != other.fingerprint()
    assert torch.equal(states[0], torch.get_rng_state()) and (states[1] == np.random.get_state()[1]).all()
    assert screen.obs.equals(before.obs) and (screen.X != before.X).nnz == 0
    assert set(first.training.cells) == set(screen.obs_names[screen.obs["split"] == "train"])
    assert {"loss", "validation_loss"} <= set(first.training.history)


def test_saving_and_loading(screen, cvae, judge, tmp_path):
    cvae.save(tmp_path / "model")
    assert {file.suffix for file in (tmp_path / "model").iterdir()} == {".json", ".safetensors"}
    loaded = ve.models.CVAE.load(tmp_path / "model")
    assert judge(screen, model=loaded) == judge(screen, model=cvae)
    pd.testing.assert_frame_equal(loaded.training.history, cvae.training.history)
    (tmp_path / "model" / "weights.safetensors").write_text("cut short")
    for folder in (tmp_path, tmp_path / "model"):
        with pytest.raises(ValueError, match="holds no CVAE"):
            ve.models.CVAE.load(folder)


def test_the_loss_is_the_negative_binomial(screen, cvae):
    batch = next(Inputs(cvae, screen).batches(np.arange(50), 50))
    with cvae.evaluating():
        sharing.seed(0, torch.device("cpu"))
        loss, _ = cvae.module.losses(*cvae._arguments(batch))
        sharing.seed(0, torch.device("cpu"))
        mean, theta = (
            cvae.decode({"z": cvae.encode(batch)["z"].rsample()}, batch)["X"].mean,
            cvae.module.log_theta.exp(),
        )
    expected = -NegativeBinomial(theta, logits=(mean / theta).log()).log_prob(batch.values["X"]).sum(dim=1).mean()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)


def test_a_plain_cvae_passes_the_first_gates():
    adata = ve.datasets.pbmc()
    ve.pp.split(adata)
    gates = ve.tl.gates(adata, ve.models.CVAE.train(adata)).gates.set_index("gate")["status"]
    assert (gates[0], gates[1]) == ("pass", "pass")


def test_gate_2_needs_no_cell_types(screen, cvae):
    verdict = ve.tl.gates(screen, cvae, stop_early=False, **KEY)
    assert verdict.gates.set_index("gate")["status"][2] == "pass"
    assert verdict.scores["perturb_response.skill"] > 0.05


def test_the_cvae_refuses_bad_input(screen):
    with pytest.raises(ValueError, match="raw counts"):
        ve.models.CVAE.train(type(screen)(screen.X.log1p(), screen.obs, screen.var))
    with pytest.raises(ValueError, match="training cells"):
        ve.models.CVAE.train(screen[:10].copy())
    with pytest.raises(ValueError, match="no row for any training target"):
        ve.models.CVAE.train(screen, embeddings=pd.DataFrame(np.ones((3, 2))), **KEY)


def oracle(screen, truth, strength=1.0):
    """Wrap a decoder that knows every true shift."""
    control = ve.metrics.profiles(screen.X, screen.obs["perturbation"]).loc["control"].to_numpy()
    rates = torch.tensor(np.expm1(np.maximum(control + strength * np.vstack([0 * control, truth]), 1e-3))).float()
    return ve.models.wrap(
        lambda x, _: Normal(torch.zeros(len(x), 2), 1.0),
        lambda z, covariates, library: Poisson(rates[covariates["perturbation"]] * library / 1e4),
        var_names=screen.var_names,
        train_cells=screen.obs_names[screen.obs["split"] == "train"],
        covariates={"perturbation": ["control", *truth.index]},
    )


def test_a_wrapped_model_decodes_new_labels_only_if_declared(screen, truth, judge):
    refused = judge(screen, model=oracle(screen, truth))
    assert refused.status == "inconclusive" and "never trained" in refused.notes["skill"]
    assert "extrapolates=True" in refused.next_step
    assert refused.scores["seen_r2"] > 0.7
    verdict = judge(screen, model=oracle(screen, truth), extrapolates=True)
    assert verdict.scores["skill"] == pytest.approx(judge(screen, truth).scores["skill"], abs=0.03)
    blind = judge(screen, model=oracle(screen, truth, 0), extrapolates=True)
    assert blind.status == "fail" and "mode_collapse" in set(blind.flags["flag"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "setup", [{"batch_key": "perturbation"}, {"categorical_covariate_keys": ["donor", "perturbation"]}]
)
def test_scvi_counterfactuals(cell_types, judge, setup):
    scvi = pytest.importorskip("scvi")
    adata, _ = cell_types
    adata.obs["perturbation"] = adata.obs["perturbation"].astype(str).mask(np.arange(900) >= 800, "unseen")
    options = {"groupby": "cell_type", "held_out": [("stimulated", "B"), "unseen"]}
    ve.pp.hold_out_perturbations(adata, scheme="cell_type", **options, **KEY)
    train = adata[adata.obs["split"] == "train"].copy()
    scvi.model.SCVI.setup_anndata(train, **setup)
    model = scvi.model.SCVI(train, gene_likelihood="nb", n_hidden=32)
    model.train(10, enable_progress_bar=False, plan_kwargs={"lr": 0.02})

    verdict = judge(adata, model=model, groupby="cell_type")
    table = verdict.per_perturbation
    assert "never trained" in table["remark"]["unseen", "T"] and np.isnan(table["r2"]["unseen", "T"])
    assert table["decides"]["stimulated", "B"]
    if "batch_key" in setup:
        controls = adata[(adata.obs["perturbation"] == "control") & (adata.obs["cell_type"] == "B")].copy()
        before, after = (
            np.log1p(model.get_normalized_expression(controls, transform_batch=batch, library_size=1e4).mean())
            for batch in ("control", "stimulated")
        )
        ours = verdict.per_gene.query("group == 'B'").set_index("gene")["predicted"]
        assert ve.metrics.shift_r2(after - before, ours[adata.var_names])[0] > 0.9
    with pytest.raises(ValueError, match="not conditioned on"):
        judge(adata, model=model, perturbation_key="cell_type", control="T", held_out=["B"])


def test_a_few_hundred_deep_cells_are_not_trained_until_they_overfit(real):
    adata = real("pancreas_5tech")[:, :600].copy()
    ve.pp.split(adata)
    model = ve.models.CVAE.train(adata)
    assert len(model.training.history) < 25
    assert ve.tl.gates(adata, model, preset="smoke").gates["status"].iloc[0] == "pass"


def test_the_gates_judge_a_model_of_log_values(screen):
    screen.X = np.log1p(screen.X.toarray() / np.asarray(screen.X.sum(axis=1)) * 1e4)
    means = screen.to_df().groupby(screen.obs["perturbation"], observed=True).mean()
    model = ve.models.wrap(
        lambda x, _: Normal(torch.zeros(len(x), 2), 1.0),
        lambda z, covariates, _: Normal(torch.tensor(means.to_numpy(np.float32))[covariates["perturbation"]], 1.0),
        var_names=screen.var_names,
        covariates={"perturbation": list(means.index)},
    )
    part = ve.tl.gates(screen, model, stop_early=False, preset="smoke", **KEY).parts["perturb_response"]
    assert part.params["values"] == "log" and part.scores["seen_pearson"] > 0.8
