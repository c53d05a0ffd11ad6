import ast
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vae_eval as ve
from vae_eval.models.resolve import adapter_for
from vae_eval.protocol.advice.run import Run
from vae_eval.protocol.flags import FLAGS
from vae_eval.protocol.judge import Judge
from vae_eval.protocol.rules import RULES
from vae_eval.protocol.verdict import conclude
from vae_eval.results import Estimate, Result
from vae_eval.results.recipe import Recipe, Setting, literal

JUDGE = Judge()
SETTINGS = {
    "setup": {"batch_key": "donor", "categorical_covariate_keys": None},
    "model": {"n_latent": 10, "gene_likelihood": "nb", "dropout_rate": 0.1},
    "train": {"max_epochs": None, "train_size": None},
    "plan": {"n_epochs_kl_warmup": None, "max_kl_weight": None},
}
RECIPE = Recipe(
    "scvi.model.SCVI",
    "setup_anndata",
    {
        name: Setting(call, value, name in ("batch_key", "gene_likelihood"))
        for call, values in SETTINGS.items()
        for name, value in values.items()
    },
    "model.adata.var_names",
)


def advised(*failed, epochs=400, kl_weight=1.0, n_latent=10, **facts):
    """The verdict on a model that is sound in all but these checks and facts."""
    statuses = dict.fromkeys(["loss_settled", "held_out_gain", "probe"], "pass") | dict.fromkeys(failed, "fail")
    checks = [JUDGE.decide(name, status, "It is so.", Estimate(0.9)) for name, status in statuses.items()]
    training = Result("training", {"epochs": epochs, "kl_weight": kl_weight, "n_latent": n_latent})
    training.params["kl_weight_rising"] = "kl_warmup" in failed
    run = Run(training, RECIPE, n_train=9000, n_cells=10_000, n_test=1000, batch_key="donor", has_batch=True)
    return conclude(Result("gates"), checks, run=replace(run, **facts))


@pytest.mark.parametrize(
    ("failed", "facts", "flag", "setting"),
    [
        (["batch_mixing"], {"batch_key": "site", "has_batch": False}, "batch_effect", 'batch_key="site"'),
        (["batch_mixing", "kl_warmup"], {"epochs": 60, "kl_weight": 0.15}, "batch_effect", '"n_epochs_kl_warmup": 25'),
        (["latent_used"], {"kl_weight": 100.0}, "posterior_collapse", '"max_kl_weight": 1}'),
        (["held_out_gain"], {"kl_weight": 8.0}, "posterior_collapse", '"max_kl_weight": 1}'),
        (["held_out_gain"], {"n_latent": 1}, "uninformative_latent", "n_latent=10"),
        (["held_out_gain"], {"epochs": 3}, "undertrained", "max_epochs=100"),
        (["neighbours"], {"epochs": 23}, "uninformative_latent", "max_epochs=100"),
        (["generated_cells"], {"kl_weight": 0.0}, "prior_mismatch", '"max_kl_weight": 1}'),
        (["generalisation"], {"n_train": 150}, "overfitting", "train_size=0.8"),
        (["generated_cells"], {"n_train": 150}, "prior_mismatch", "max_epochs=100, train_size=0.8"),
        (["generalisation"], {}, "overfitting", "dropout_rate=0.3"),
        (["labels_not_removed"], {"predicts_labels": {"donor": 1.0}}, "overcorrection", "setup_anndata(adata)"),
        (["no_leakage"], {"split_key": "fold"}, "leakage", 'adata[adata.obs["fold"] == "train"]'),
    ],
)
def test_the_advice_changes_the_setting_at_fault(failed, facts, flag, setting):
    verdict = advised(*failed, **facts)
    assert verdict.flags["flag"][0] == flag
    assert setting in verdict.code and verdict.next_step.endswith(verdict.code)
    assert all(line.strip() in str(verdict) for line in verdict.code.splitlines())
    ast.parse(verdict.code)


@pytest.mark.parametrize("check", ["batch_mixing", "dispersion", "generated_cells", "held_out_gain", "neighbours"])
def test_a_model_that_followed_the_general_advice_is_told_that_no_setting_will_help(check):
    verdict = advised(check)
    assert not verdict.code and "likely to help" in verdict.next_step
    assert FLAGS[RULES[check].flag].action not in verdict.next_step


@pytest.mark.parametrize(
    ("facts", "doubted"), [({}, True), ({"predicts_labels": {"donor": 0.1}}, False), ({"batch_is_stated": True}, False)]
)
def test_a_model_that_loses_types_is_not_trained_longer_on_a_covariate_that_follows_them(facts, doubted):
    check = replace(JUDGE.decide("probe", "pass", "It loses a rare type."), fitness="limited")
    run = Run(Result("training", {"epochs": 30}), RECIPE, n_train=9000, n_cells=10_000, batch_key="donor")
    run = replace(run, **{"has_batch": True, "predicts_labels": {"donor": 0.4}} | facts)
    verdict = conclude(Result("gates"), [check], run=run)
    assert ("'donor', which partly follows" in verdict.next_step) == doubted
    assert not verdict.code if doubted else "max_epochs=100" in verdict.code and 'batch_key="donor"' in verdict.code


def test_an_unfinished_warm_up_is_named_even_in_a_pass():
    verdict = advised("kl_warmup", epochs=80, kl_weight=0.2)
    assert verdict.status == "pass" and "warm-up did not finish" in str(verdict)
    assert verdict.advice.loc["max_epochs"].tolist() == ["80", "100"]
    assert (advised().code, advised().next_step) == ("", "Use it.")


@pytest.mark.parametrize(
    ("facts", "line"),
    [
        ({"split_key": "fold", "train_values": ["Training"]}, 'cells = adata[adata.obs["fold"] == "Training"].copy()'),
        ({"split_key": "fold", "train_values": ["a", "A"]}, 'adata.obs["fold"].isin(["a", "A"])'),
        ({"has_other_genes": True, "on_disk": True}, "cells = adata[:, model.adata.var_names].to_memory()"),
        ({"pretrained": True}, "max_epochs=100"),
    ],
)
def test_the_code_suits_the_data_and_the_model(facts, line):
    verdict = advised("batch_mixing", epochs=20, has_batch=False, **facts)
    assert line in verdict.code
    assert ("Training was short" in verdict.next_step) == ("pretrained" not in facts)


def test_a_short_run_is_not_told_to_train_for_less():
    check = replace(JUDGE.decide("dispersion", "fail", "It is so."), action="Train for fewer epochs.")
    runs = [Run(Result("training", {"epochs": n}), RECIPE, n_train=9000, n_cells=10_000) for n in (2, 400)]
    short, long = (conclude(Result("gates"), [check], run=run).next_step for run in runs)
    assert "max_epochs=100" in short and "fewer" not in short and long == check.action


def test_unverified_cells_are_explained_only_if_the_model_may_be_worth_keeping():
    check = JUDGE.decide("held_out_cells", "inconclusive", "They are not verified.", remedy="Vouch for them.")
    runs = [Run(Result("training", {"epochs": 400}), RECIPE, n_train=n, n_cells=10_000) for n in (150, 9000)]
    few, many = (conclude(Result("gates"), [check], run=run).next_step for run in runs)
    assert few.startswith("It was trained on only 150") and "Vouch" not in few
    assert many.startswith("Vouch for them. Otherwise train a new model")


def test_the_first_sentence_says_what_a_model_with_limits_is_for():
    assert advised().summary == "Usable."
    limited = advised("every_type_generated").summary
    assert limited.startswith("Usable for embedding, but some kinds of cell")
    assert advised("batch_mixing").next_step.startswith("Use it only for what is marked fit.")
    assert advised("generated_cells", "batch_mixing").summary.startswith(
        "Not usable for integration, nor for generation"
    )


def test_a_model_of_unknown_make_is_advised_in_words():
    verdict = advised("held_out_gain", "loss_settled", epochs=30, recipe=None)
    assert not verdict.code and "60 epochs" in verdict.next_step


@given(st.recursive(st.text() | st.integers() | st.none(), lambda inner: st.lists(inner, max_size=3), max_leaves=5))
def test_any_column_name_stays_text_in_the_code(value):
    assert ast.literal_eval(literal(value)) == value and len(literal(value).splitlines()) == 1


def followed(verdict, adata, model, **modules):
    names = {"ve": ve, "adata": adata, "model": model, **modules}
    exec(verdict.code, names)
    return names["model"]


def test_pasting_the_advice_mends_an_scvi_model():
    scvi = pytest.importorskip("scvi")
    scvi.settings.seed = 0
    adata = ve.datasets.simulate_counts(400, 40, n_types=3, type_effect=1.5, n_batches=2)
    adata.layers["it's counts"] = adata.X.copy()
    ve.pp.split(adata, test_size=0.3)
    genes = adata[adata.obs["split"] == "train", 2:].copy()
    scvi.model.SCVI.setup_anndata(genes, layer="it's counts", batch_key="batch")
    model = scvi.model.SCVI(genes, n_hidden=32)
    model.train(5, batch_size=64, plan_kwargs={"lr": 0.004, "weight_decay": 0.001})
    verdict = ve.tl.gates(adata, model)
    assert verdict.flags["flag"][0] == "undertrained" and "warm-up did not finish" in verdict.next_step
    assert all(setting in verdict.code for setting in ("batch_size=64", '"lr": 0.004', '"weight_decay": 0.001'))
    on_test_cells = ve.tl.gates(adata[adata.obs["split"] == "test"].copy(), model, preset="smoke")
    assert on_test_cells.code.startswith("cells = model.adata.copy()")

    new = followed(verdict, adata, model, scvi=scvi)
    assert adapter_for(new, adata).config == adapter_for(model, adata).config
    after = ve.tl.gates(adata, new, split_key="split", preset="smoke")
    assert after.checks.set_index("check")["status"][["kl_warmup", "held_out_cells", "no_leakage"]].eq("pass").all()
    assert "undertrained" not in set(after.flags["flag"])


def test_scanvi_keeps_its_settings_and_has_its_warm_up_named():
    scvi = pytest.importorskip("scvi")
    adata = ve.datasets.simulate_counts(200, 30, n_types=2)
    scvi.model.SCANVI.setup_anndata(adata, "cell_type", "Unknown")
    model = scvi.model.SCANVI(adata, n_hidden=16)
    model.train(3, n_samples_per_label=20)
    verdict = ve.tl.gates(adata, model, preset="smoke")
    assert "after 3 epochs the weight was only 0.005" in verdict.next_step
    assert "n_samples_per_label=20" in verdict.code


def test_families_that_overwrite_plan_kwargs_get_the_warm_up_directly():
    scvi = pytest.importorskip("scvi")
    adata = scvi.data.synthetic_iid(batch_size=30, n_genes=10, n_proteins=4)
    scvi.model.TOTALVI.setup_anndata(adata, protein_expression_obsm_key="protein_expression")
    model = scvi.model.TOTALVI(adata, empirical_protein_background_prior=False)
    model.train(1)
    code = adapter_for(model, adata).recipe.code("adata", {"max_epochs": 4, "n_epochs_kl_warmup": 2}, [])
    exec(code, names := {"scvi": scvi, "adata": adata})
    assert names["model"].trainer.lightning_module.n_epochs_kl_warmup == 2


def test_pasting_the_advice_gives_a_cvae_its_batch():
    adata = ve.datasets.simulate_counts(1300, 50, n_types=2, n_batches=2, batch_effect=1.5)
    model = ve.models.CVAE.train(adata, n_hidden=32)
    verdict = ve.tl.gates(adata, model, batch_key="batch")
    assert "batch_effect" in set(verdict.flags["flag"])
    new = followed(verdict, adata, model)
    assert (new.batch_key, new.config["n_hidden"]) == ("batch", 32)
    mixing = [ve.tl.mixing(adata, each, batch_key="batch").scores["within_label_mixing"] for each in (model, new)]
    assert np.diff(mixing) > 0.2
