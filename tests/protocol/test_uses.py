from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import NegativeBinomial, Normal

import vae_eval as ve
from vae_eval.protocol.judge import Judge
from vae_eval.protocol.verdict import conclude, gate_status
from vae_eval.results import Result

JUDGE = Judge()


def gate(**statuses):
    return [JUDGE.decide(name, status, f"It is {status}.") for name, status in statuses.items()]


@pytest.fixture
def unlabelled(adata):
    del adata.obs["cell_type"]
    return adata


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ({"probe": "tie", "neighbours": "tie", "denoising": "tie"}, "tie"),
        ({"probe": "tie", "neighbours": "tie", "denoising": "pass"}, "pass"),
        ({"probe": "skipped", "neighbours": "tie", "mixing_gain": "pass"}, "pass"),
        ({"probe": "pass", "neighbours": "fail"}, "fail"),
        ({"probe": "skipped", "neighbours": "skipped", "mixing_gain": "pass", "denoising": "pass"}, "inconclusive"),
        ({"probe": "tie", "skill": "pass"}, "pass"),
        ({"probe": "pass", "skill": "inconclusive"}, "inconclusive"),
        ({"probe": "pass", "skill": "skipped"}, "inconclusive"),
        ({"probe": "pass", "alignment": "tie"}, "tie"),
    ],
)
def test_the_rule_of_gate_2(statuses, expected):
    assert gate_status(gate(**statuses)) == expected


STATUSES = st.sampled_from(["pass", "fail", "inconclusive", "skipped"])


@given(st.fixed_dictionaries(dict.fromkeys(["held_out_gain", "generated_cells", "probe", "usual_pca"], STATUSES)))
def test_no_use_is_fit_unless_the_model_and_its_own_checks_hold(statuses):
    verdict = conclude(Result("gates"), gate(**statuses))
    assert verdict.next_step
    fit = verdict.uses["status"] == "fit"
    assert fit["embedding"] == (
        statuses["probe"] == "pass" and "fail" not in (statuses["usual_pca"], statuses["held_out_gain"])
    )
    assert not fit["generation"] or statuses["generated_cells"] == "pass"


def test_a_tie_raises_no_flag():
    verdict = conclude(Result("gates"), gate(held_out_gain="pass", probe="tie"))
    assert (verdict.status, len(verdict.flags)) == ("tie", 0)
    assert "about as good" in verdict.summary
    assert "Verdict: TIE" in repr(verdict)
    assert conclude(Result("gates"), gate(probe="tie"), withheld="Too few cells.").status == "inconclusive"


def test_a_sound_model_is_decided_without_labels(unlabelled, model):
    verdict = ve.tl.gates(unlabelled, model)
    assert verdict.status in ("pass", "tie")
    assert verdict.flags.empty
    assert list(verdict.uses.index) == ["embedding", "denoising", "differential_expression", "generation"]
    assert list(verdict.uses.loc[["embedding", "generation"], "status"]) == ["fit", "fit"]
    assert ve.get.result(unlabelled, "gates").uses.equals(verdict.uses)


def test_a_latent_that_loses_structure_fails_without_labels(unlabelled, trained):
    model = trained.wrap()
    model.embed = lambda posterior: (20 * posterior["z"].mean).sin()
    verdict = ve.tl.gates(unlabelled, model)
    assert (verdict.status, list(verdict.flags["flag"])) == ("fail", ["uninformative_latent"])
    assert list(verdict.uses.loc["embedding", ["status", "baseline"]]) == ["unfit", "worse"]
    assert verdict.uses.loc["generation", "status"] == "fit"


def test_other_uses_are_judged_where_generation_fails(adata, trained):
    uses = ve.tl.gates(adata, trained.wrap(prior=Normal(3.0, 1.0))).uses["status"]
    assert (uses["generation"], uses["embedding"]) == ("unfit", "fit")


def test_a_collapsed_model_is_fit_for_nothing(adata, trained):
    model = trained.wrap(encode=lambda x, _: Normal(torch.zeros(len(x), 6), 1.0))
    assert set(ve.tl.gates(adata, model).uses["status"]) == {"unfit"}


def test_a_poor_denoiser_limits_its_use_and_fails_nothing(adata, trained):
    def decode(z, covariates, library):
        counts = trained.net.decode(0.7 * z, covariates, library)
        return NegativeBinomial(counts.total_count, logits=counts.logits, validate_args=False)

    verdict = ve.tl.gates(adata, trained.wrap(decode=decode))
    assert verdict.status == "pass"
    assert list(verdict.uses.loc["denoising", ["status", "baseline"]]) == ["limited", "worse"]


def test_unverified_cells_make_no_decoder_fit(adata, trained):
    adata.obs["split"] = np.random.default_rng(5).permutation(adata.obs["split"])
    uses = ve.tl.gates(adata, trained.wrap(train_cells=None)).uses["status"]
    assert set(uses[["denoising", "differential_expression", "generation"]]) == {"untested"}


def test_a_decoder_that_invents_markers_is_not_fit_for_differential_expression(adata, trained):
    invented = torch.randn(6, adata.n_vars, generator=torch.Generator().manual_seed(0))

    def decode(z, covariates, library):
        counts = trained.net.decode(z, covariates, library)
        return NegativeBinomial(counts.total_count, logits=counts.logits + z @ invented, validate_args=False)

    honest, inventive = (
        ve.tl.gates(adata, model, stop_early=False).uses.loc["differential_expression"]
        for model in (trained.wrap(), trained.wrap(decode=decode))
    )
    assert (honest["status"], honest["baseline"]) == ("fit", "same")
    assert (inventive["status"], inventive["baseline"]) == ("unfit", "worse")


def test_mixing_alone_makes_no_integration_fit():
    mixes = replace(JUDGE.decide("batch_mixing", "pass", "Batches mix."), fitness="fit")
    for neighbours, expected in (("tie", "fit"), ("skipped", "untested")):
        verdict = conclude(Result("gates"), [mixes, *gate(neighbours=neighbours)])
        assert verdict.uses.loc["integration", "status"] == expected


def test_missing_evidence_is_named_for_every_task_and_use():
    checks = [
        *gate(held_out_gain="pass", dispersion="pass"),
        JUDGE.skip("generated_cells", "Too few cells."),
        JUDGE.skip("probe", "No labels."),
        JUDGE.skip("neighbours", "No molecules."),
    ]
    assert list(conclude(Result("gates"), checks).uses["reason"]) == ["No labels, and no molecules.", "Too few cells."]
    assert conclude(Result("gates"), checks[3:]).next_step == "No labels. No molecules."


def test_skipped_required_evidence_holds_a_use_back():
    uses = conclude(Result("gates"), gate(held_out_gain="skipped", skill="pass")).uses
    assert uses.loc["perturbation", "status"] == "untested"
    uses = conclude(Result("gates"), gate(generated_cells="pass") + gate(generated_cells="skipped")).uses
    assert uses.loc["generation", "status"] == "untested"


def test_a_batch_without_labels_cannot_hide_its_batch_effect(adata, trained):
    query = np.arange(adata.n_obs) % 2 == 1
    adata.obs["batch"] = np.where(query, "query", "reference")
    adata.obs["cell_type"] = adata.obs["cell_type"].where(~query)
    model = trained.wrap(
        encode=lambda x, given: Normal(torch.column_stack([trained.net.encode(x, {}).mean, 9.0 * given["batch"]]), 0.3),
        decode=lambda z, *rest: trained.net.decode(z[:, :6], *rest),
        covariates={"batch": ["query", "reference"]},
    )
    verdict = ve.tl.gates(adata, model, stop_early=False)
    assert verdict.uses.loc["integration", "status"] == "unfit"
    assert "'query'" in verdict.notes["mixing.populations"]


def test_groups_that_do_not_differ_test_no_differential_expression(adata, model):
    adata.obs["cell_type"] = np.random.default_rng(1).choice(list("abc"), adata.n_obs)
    assert ve.tl.gates(adata, model).uses.loc["differential_expression", "status"] == "untested"
