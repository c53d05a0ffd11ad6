from types import SimpleNamespace

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse, special
from torch.distributions import Normal, Poisson

import vae_eval as ve
from vae_eval.protocol import molecules
from vae_eval.protocol.judge import Judge
from vae_eval.protocol.verdict import conclude
from vae_eval.results import Estimate

N_GENES, N_TYPES = 150, 6


@pytest.fixture(scope="module")
def known():
    """Poisson cells of known types in two batches, and models that read the type from the counts."""
    rng = np.random.default_rng(0)
    by_type, by_batch = (
        rng.normal(size=N_GENES) + rng.normal(0, 0.5, (N_TYPES, N_GENES)),
        rng.normal(0, 0.3, (2, N_GENES)),
    )
    types, batches = rng.integers(N_TYPES, size=1500), rng.integers(2, size=1500)
    shares = special.softmax(by_type[types] + by_batch[batches], axis=1)
    obs = pd.DataFrame({"batch": batches.astype(str), "group": types.astype(str)}, [f"c{i}" for i in range(1500)])
    adata = ad.AnnData(sparse.csr_matrix(rng.poisson(300 * shares).astype(np.float32)), obs)
    truth = torch.tensor(special.log_softmax(by_type + by_batch[:, None], axis=2), dtype=torch.float32)

    def wrap(logits=truth, blur=None, covariates=()):
        def encode(x, given):
            z = torch.einsum("cg,ctg->ct", x, truth[given["batch"]]).softmax(dim=1)
            return Normal(z if blur is None else blur(z, x), 1e-3)

        def decode(z, given, library):
            weights = torch.nn.functional.pad(z, (0, N_TYPES - z.shape[1])).clamp(min=1e-9)
            return Poisson(torch.einsum("ct,ctg->cg", weights, logits[given["batch"]].softmax(dim=2)) * library)

        columns = {key: sorted(set(obs[key])) for key in ("batch", *covariates)}
        return ve.models.wrap(
            encode, decode, var_names=adata.var_names, train_cells=obs.index[:1000], covariates=columns
        )

    return SimpleNamespace(adata=adata, truth=truth, wrap=wrap, types=types[1000:], batches=batches[1000:])


def no_types(z, x):
    return x[:, :N_TYPES].sin()


def statuses(result):
    return {check.rule.name: (check.status, check.flag) for check in molecules.checks(Judge(), result)}


def test_denoisers_rank_as_their_distance_to_the_true_rates(known):
    noise = torch.randn(known.truth.shape, generator=torch.Generator().manual_seed(0))
    mean = known.truth.exp().mean(dim=1, keepdim=True).log()
    denoisers = [known.truth + size * noise for size in (0, 0.15, 0.3, 0.6)]
    denoisers += [torch.lerp(known.truth, mean, share) for share in (0.5, 0.9)]
    cells = known.batches, known.types
    distances = [(known.truth.exp() * (known.truth - d.log_softmax(2))).sum(2)[cells].mean().item() for d in denoisers]
    gains = [ve.tl.molecules(known.adata.copy(), known.wrap(d)).scores["decoder_gain"] for d in denoisers]
    assert list(np.argsort(gains)[::-1]) == list(np.argsort(distances))
    np.testing.assert_allclose(gains[0] - np.array(gains), distances, atol=0.01)


def test_the_true_model_wins_and_a_latent_without_the_types_fails(known):
    result = ve.tl.molecules(known.adata.copy(), known.wrap())
    assert result.estimates["decoder_advantage"].low > 0
    assert statuses(result)["denoising"] == ("pass", None)
    assert statuses(result)["neighbours"][0] in ("pass", "tie")
    assert list(result.per_batch["n_cells"]) == list(np.bincount(known.batches))
    blind = ve.tl.molecules(known.adata.copy(), known.wrap(blur=no_types))
    assert statuses(blind)["neighbours"] == ("fail", "uninformative_latent")


def test_a_tiny_latent_fails_even_where_a_pca_as_tiny_gains_nothing(known):
    result = ve.tl.molecules(known.adata.copy(), known.wrap(blur=lambda z, x: z[:, :1]))
    assert statuses(result)["neighbours"][0] == "fail" or statuses(result)["usual_neighbours"][0] == "fail"
    result.undefined(["latent_advantage"], "One component predicts nothing.")
    assert statuses(result)["usual_neighbours"] == ("fail", "uninformative_latent")


def test_copying_the_input_earns_nothing(known):
    model = ve.models.wrap(
        lambda x, _: Normal(x, 1e-3),
        lambda z, *_: Poisson(z.clamp(min=0) + 0.05),
        var_names=known.adata.var_names,
        train_cells=known.adata.obs_names[:1000],
    )
    assert ve.tl.molecules(known.adata.copy(), model).estimates["decoder_advantage"].high < -1


@pytest.mark.parametrize("n_conditions", [1, 40])
def test_the_mean_cell_is_no_denoiser_where_cells_hardly_differ(n_conditions):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=N_GENES) + rng.normal(0, 0.08, (1500, 1)) * rng.normal(size=N_GENES)
    adata = ad.AnnData(sparse.csr_matrix(rng.poisson(100 * special.softmax(logits, axis=1)).astype(np.float32)))
    adata.obs["batch"] = (np.arange(1500) % n_conditions).astype(str)
    mean = torch.tensor(adata.X[:1000].sum(axis=0).A1 / adata.X[:1000].sum())
    model = ve.models.wrap(
        lambda x, _: Normal(x[:, :2], 1.0),
        lambda z, _, library: Poisson(mean * library),
        var_names=adata.var_names,
        train_cells=adata.obs_names[:1000],
    )
    result = ve.tl.molecules(adata, model, batch_key="batch")
    assert result.scores["decoder_gain"] < 0.002
    assert result.scores["pca_gain"] > result.scores["decoder_gain"] - 0.0005
    assert statuses(result)["denoising"][0] != "pass"


def test_a_covariate_that_holds_the_types_is_named_and_earns_no_pass(known):
    told = ve.tl.molecules(known.adata.copy(), known.wrap(covariates=["group"]))
    assert told.params["suspect_covariates"] == ["group"]
    assert statuses(told)["denoising"] == ("tie", None)
    erased = ve.tl.molecules(known.adata.copy(), known.wrap(blur=no_types, covariates=["group"]))
    assert statuses(erased)["neighbours"] == ("fail", "overcorrection")


def test_a_technical_covariate_confines_the_neighbours_whatever_its_name(known):
    adata = known.adata.copy()
    adata.obs["lane"] = np.arange(adata.n_obs) % 2
    result = ve.tl.molecules(adata, known.wrap(), batch_key="lane")
    assert result.params["suspect_covariates"] == []
    assert abs(result.scores["latent_advantage"]) < 0.1


@pytest.mark.parametrize(("latent", "fails"), [(None, False), (no_types, True)])
def test_a_latent_is_not_charged_for_a_continuous_covariate_but_still_for_the_types(latent, fails):
    rng = np.random.default_rng(0)
    by_type, slope = torch.tensor(rng.normal(0, 0.35, (N_TYPES, N_GENES))), torch.tensor(rng.normal(0, 0.28, N_GENES))
    obs = pd.DataFrame({"stress": rng.normal(size=1500), "noise": rng.normal(size=1500)}, map(str, range(1500)))

    def shares(given):
        return (by_type + given["stress"][:, None, None] * slope).softmax(dim=2).float()

    rates = 300 * shares({"stress": torch.tensor(obs["stress"].to_numpy())})[range(1500), np.arange(1500) % N_TYPES]
    adata = ad.AnnData(sparse.csr_matrix(rng.poisson(rates).astype(np.float32)), obs)

    def encode(x, given):
        z = torch.einsum("cg,ctg->ct", x, shares(given).log()).softmax(dim=1)
        return Normal(z if latent is None else latent(z, x), 1e-3)

    def decode(z, given, library):
        return Poisson(torch.einsum("ct,ctg->cg", z.clamp(min=1e-9), shares(given)) * library)

    model = ve.models.wrap(
        encode, decode, var_names=adata.var_names, train_cells=obs.index[:1000], covariates=["stress", "noise"]
    )
    result = ve.tl.molecules(adata, model)
    assert (statuses(result)["neighbours"][0] == "fail") == fails
    assert fails or abs(result.scores["latent_advantage"]) < 0.05


def test_the_order_and_storage_of_cells_play_no_part(known):
    shuffled = known.adata[np.random.default_rng(0).permutation(1500)].copy()[:, ::-1].copy()
    shuffled.X = shuffled.X.toarray()
    first, second = (ve.tl.molecules(adata, known.wrap()).intervals for adata in (known.adata.copy(), shuffled))
    pd.testing.assert_frame_equal(first, second, atol=1e-3)


def test_large_data_are_scored_in_whole_batches(known, caps):
    caps(smoothed_cells=600)
    result = ve.tl.molecules(known.adata.copy(), known.wrap())
    assert (len(result.per_batch), result.params["n_reference"] <= 600) == (1, True)


def test_a_lead_over_a_smoother_with_few_of_the_cells_earns_no_pass(known, caps):
    caps(smoothed_cells=400)
    result = ve.tl.molecules(known.adata.copy(), known.wrap())
    assert result.estimates["decoder_advantage"].low > 0.02
    assert statuses(result)["denoising"] == ("tie", None)


def test_reads_are_not_split(known):
    adata = known.adata.copy()
    counts, amplified = adata.X.toarray(), (adata.obs["batch"] == "1").to_numpy()
    counts[amplified] *= 7
    adata.X = counts
    result = ve.tl.molecules(adata, known.wrap())
    assert list(result.per_batch.index) == ["0"]
    assert "reads" in result.notes["left_out"]
    adata.X[~amplified] *= 7
    result = ve.tl.molecules(adata, known.wrap())
    assert result.scores.isna().all()
    assert "reads" in result.notes["decoder_advantage"]


def test_training_cells_and_continuous_values_are_not_scored(known):
    assert "held-out" in ve.tl.molecules(known.adata[:1000].copy(), known.wrap()).notes["decoder_gain"]
    model = ve.models.wrap(lambda x, _: Normal(x, 1.0), lambda z, *_: Normal(z, 1.0), var_names=known.adata.var_names)
    assert "not read counts" in ve.tl.molecules(known.adata.copy(), model).notes["pca_gain"]


@pytest.mark.parametrize("first", [500, 1000])
def test_no_lead_is_given_over_a_baseline_that_lacks_the_training_cells(known, first):
    result = ve.tl.molecules(known.adata[first:].copy(), known.wrap())
    assert result.scores["decoder_gain"] > 0
    assert result.scores.filter(like="advantage").isna().all()
    assert "Pass the training cells" in result.notes["latent_advantage"]
    assert {status for status, _ in statuses(result).values()} == {"skipped"}


def test_a_batch_that_is_held_out_whole_supplies_its_own_neighbours(known):
    adata = known.adata.copy()
    adata.obs["donor"] = np.where(np.arange(adata.n_obs) < 1000, "trained", "new")
    result = ve.tl.molecules(adata, known.wrap(), batch_key="donor")
    assert result.params["n_scored"] == 250
    assert statuses(result)["neighbours"][0] in ("pass", "tie")


def test_a_latent_is_not_charged_for_the_perturbations_that_its_decoder_is_given():
    screen = ve.datasets.simulate_screen(n_singles=4, n_doubles=0, n_null=0, n_genes=80, n_cells=120, n_controls=120)
    ve.pp.split(screen, test_size=0.3)
    result = ve.tl.molecules(screen, ve.models.CVAE.train(screen, perturbation_key="perturbation", epochs=25))
    assert statuses(result)["neighbours"][0] != "fail"


def test_a_wide_interval_is_no_tie(known):
    result = ve.tl.molecules(known.adata.copy(), known.wrap())
    result.estimates |= dict.fromkeys(["decoder_advantage", "latent_advantage"], Estimate(-0.3, -0.65, 0.05))
    verdict = conclude(result, molecules.checks(Judge(), result))
    assert set(verdict.uses["status"]) == {"untested"}
    assert verdict.uses["reason"].str.startswith("Too few cells").all()
    assert (verdict.status, "test_size" in verdict.next_step) == ("inconclusive", True)
