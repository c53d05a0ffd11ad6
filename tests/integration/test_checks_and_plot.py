import matplotlib.pyplot as plt
import numpy as np
import pytest

import vae_eval as ve
from vae_eval.protocol.integration import checks, mixes_better_than_pca
from vae_eval.protocol.judge import Judge
from vae_eval.protocol.verdict import gate_status


def judged(adata, thresholds=None):
    judge, result = Judge(thresholds), ve.tl.mixing(adata, use_rep="latent", batch_key="batch")
    found = [check for check in checks(judge, result) if check.rule.name not in ("batch_groups", "mixing_gain")]
    return found, mixes_better_than_pca(judge, result)


@pytest.mark.parametrize("n", [600, 6000])
@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.9, 0.1), (0.25,) * 4])
@pytest.mark.parametrize(
    ("latent", "flags"),
    [
        ({"shift": 0.7}, [None, None]),
        ({"shift": 6}, ["batch_effect", None]),
        ({"separation": 0}, [None, "overcorrection"]),
        ({"separation": 0, "shift": 6}, ["batch_effect", "uninformative_latent"]),
    ],
)
def test_each_fault_raises_its_own_flag(blobs, n, shares, latent, flags):
    found, better = judged(blobs(n, shares=shares, **latent))
    assert [check.flag for check in found] == flags
    assert [check.status for check in found] == ["fail" if flag else "pass" for flag in flags]
    assert better == (not any(flags))


def test_different_cell_types_in_each_batch_are_no_batch_effect(blobs):
    adata = blobs(1500)
    usual = np.where(adata.obs["cell_type"] == "type 0", 0.9, 0.1)
    adata.obs["batch"] = np.random.default_rng(1).random(1500) < usual
    found, _ = judged(adata)
    assert ve.get.result(adata).scores["kbet_rejection"] > 0.8 and found[0].status == "pass"


def test_one_batch_apart_among_mixed_ones_is_flagged_by_name(blobs):
    adata = blobs(1500, shares=(0.2,) * 5)
    adata.obsm["latent"][adata.obs["batch"] == "batch 3", -1] += 8
    (mixing, _), _ = judged(adata)
    assert (mixing.flag, mixing.decides) == ("batch_effect", False) and "batch 3 stays apart" in mixing.reason


def test_small_batches_that_lie_apart_do_not_look_mixed(blobs):
    adata = blobs(180, shares=np.full(20, 0.05), shift=50, n_dims=25)
    assert ve.tl.mixing(adata, use_rep="latent").scores["within_label_mixing"] == 0


@pytest.mark.parametrize("strays", [0, 5])
def test_where_batch_and_label_coincide_the_checks_say_so(blobs, strays):
    adata = blobs()
    adata.obs["batch"] = adata.obs["cell_type"].where(np.arange(600) >= strays, "type 0")
    found, better = judged(adata)
    assert not better and all(check.status == "skipped" and "coincide" in check.reason for check in found)


def test_missing_columns_skip_the_checks_with_a_remedy(blobs):
    adata = blobs()
    del adata.obs["cell_type"]
    adata.X = None
    assert "Pass label_key" in judged(adata)[0][0].reason
    assert not mixes_better_than_pca(Judge(), None)


def test_a_shortfall_decides_only_if_the_latent_is_no_better_than_pca(blobs):
    (mixing, _), _ = judged(blobs(shift=1.5), {"batch_mixing": 0.95})
    assert (mixing.status, mixing.flag, mixing.decides) == ("fail", "batch_effect", False)
    assert gate_status(judged(blobs(shift=6))[0]) == "fail"


def test_the_plot_shows_the_stored_scores_beside_pcas(blobs):
    adata = blobs(shift=1)
    result = ve.tl.mixing(adata, use_rep="latent")
    by_label, trade_off = ve.pl.mixing(adata).axes
    np.testing.assert_allclose(by_label.lines[0].get_xdata(), np.sort(result.per_label["within_label_mixing"]))
    points = {bars.get_label(): bars.lines[0].get_xydata()[0] for bars in trade_off.containers}
    np.testing.assert_allclose(points["PCA"], result.scores[["pca_within_label_mixing", "pca_label_conservation"]])
    assert "higher is better" in trade_off.get_xlabel() and "higher is better" in trade_off.get_ylabel()


def test_the_plot_falls_back_on_batches_and_then_on_the_reason(blobs):
    adata = blobs()
    adata.obs["batch"], adata.X = adata.obs["cell_type"].str.replace("type", r"$\no"), None
    ve.tl.mixing(adata, use_rep="latent")
    ax = plt.subplots()[1]
    assert ve.pl.mixing(adata, ax=ax) is ax and "lower is better" in ax.get_xlabel()
    ax.figure.canvas.draw()
    adata.obsm["latent"][:] = 0
    ve.tl.mixing(adata, use_rep="latent")
    assert "collapsed" in ve.pl.mixing(adata).axes[0].texts[0].get_text()
