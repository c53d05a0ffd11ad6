"""Input that once gave a flattering score, a false refusal or an obscure error."""

import mudata
import numpy as np
import pandas as pd
import pytest

import vae_eval as ve


@pytest.mark.parametrize(
    ("metric", "collapse"),
    [("cosine", lambda z: np.abs(z[:, :1]) * np.float32([1, 2, 3])), ("euclidean", lambda z: z * 1e-25)],
)
def test_cells_that_the_distance_cannot_tell_apart_do_not_mix_perfectly(paired, blobs, metric, collapse):
    result = ve.tl.align(paired(a=collapse(blobs[0]), b=collapse(blobs[1])), use_rep="X_z", metric=metric)
    assert result.scores["foscttm"] == pytest.approx(0.5, abs=0.05)
    assert np.isnan(result.scores["modality_entropy"]) and "collapsed" in result.notes["modality_mixing"]


def test_one_distant_cell_does_not_make_two_embeddings_one(paired, blobs):
    a, b, _ = blobs
    a[0] = b[0] = 1e7
    result = ve.tl.align(paired(a=a, b=b), use_rep="X_z")
    assert 0.01 < result.scores["foscttm"] < 0.2 and "fused" not in result.notes


@pytest.mark.parametrize(
    ("metric", "copy"),
    [
        ("euclidean", lambda z: z.astype(np.float16)),
        ("euclidean", lambda z: np.vstack([z[:-1], z[:1]])),
        ("cosine", lambda z: 2 * z),
    ],
)
def test_a_near_copy_of_a_fused_embedding_gets_no_score(paired, blobs, metric, copy):
    result = ve.tl.align(paired(a=blobs[0], b=copy(blobs[0])), use_rep="X_z", metric=metric)
    assert "lie on their partner" in result.notes["fused"] and np.isnan(result.scores["foscttm"])


def test_a_pair_of_a_few_cells_does_not_sway_the_means(paired, blobs):
    a, b, types = blobs
    whole = paired(types, a=a, b=b, c=(a + b) / 2)
    mdata = mudata.MuData({"b": whole["b"][:200].copy(), "c": whole["c"][197:].copy(), "a": whole["a"]})
    result = ve.tl.align(mdata, use_rep="X_z")
    assert result.per_pair["n_pairs"].tolist() == [3, 200, 203] and "'b' and 'c'" in result.notes["pairs"]
    for score in ("recall_at_1", "recall_at_10", "label_transfer_accuracy"):
        assert result.scores[score] == pytest.approx(result.per_pair[score].iloc[1:].mean())
    assert ve.pl.align(mdata, kind="confusion").get_title() in ("Labels from c to a", "Labels from a to c")


def test_labels_on_which_the_modalities_disagree_are_pointed_out(paired, blobs):
    a, b, types = blobs
    mdata = paired(types, a=a, b=b)
    assert "labels" not in ve.tl.align(mdata, use_rep="X_z", label_key="cell_type").notes
    mdata["b"].obs["cell_type"] = pd.Categorical(["other"] * 30 + [None] * 5 + list(types[35:]))
    assert "for 30 cells" in ve.tl.align(mdata, use_rep="X_z", label_key="cell_type").notes["labels"]


def test_use_rep_takes_neither_arrays_nor_the_names_of_modalities(paired, blobs):
    a, b, _ = blobs
    mdata = paired(a=a, b=b)
    for use_rep in (a, (a, b), {"a": a, "b": b}):
        with pytest.raises(TypeError, match="takes obsm keys"):
            ve.tl.align(mdata["a"], use_rep=use_rep)
    with pytest.raises(KeyError, match="'a' is not in mdata"):
        ve.tl.align(mdata, use_rep=("a", "b"))


def test_given_predictions_are_checked_and_say_what_they_cover(paired, blobs):
    mdata = paired(a=blobs[0], b=blobs[1])
    table = mdata["b"].to_df()
    assert "cover" not in ve.tl.align(mdata, predictions={"b": table}).notes["predictions"]
    note = ve.tl.align(mdata, predictions={"b": table.iloc[:3, :2]}).notes["predictions"]
    assert "3 of 400 scored cells and 2 of 6 features" in note
    for columns in ([], [0, 0, 1]):
        with pytest.raises(ValueError, match="one column"):
            ve.tl.align(mdata, predictions={"b": table.iloc[:, columns]})
    with pytest.raises(TypeError, match="not numeric .'donor'"):
        ve.tl.align(mdata, predictions={"b": table.assign(donor="x")})
