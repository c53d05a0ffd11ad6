"""Input that once gave a flattering score, a false refusal or an obscure error."""

import numpy as np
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
