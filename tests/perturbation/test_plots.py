import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure

import vae_eval as ve


def test_shift_draws_the_stored_genes(screen, truth, held_out, judge):
    verdict = judge(screen, truth)
    ax = ve.pl.shift(screen, perturbation="+".join(held_out[0].split("+")[::-1]))
    genes = verdict.per_gene[verdict.per_gene["perturbation"] == held_out[0]]
    np.testing.assert_allclose(ax.collections[1].get_offsets(), genes[["true", "predicted"]])
    assert len(ax.texts) == 8 and {text.get_text() for text in ax.texts} <= set(genes["gene"][genes["top_de"]])
    grid = ve.pl.shift(screen, perturbation=[*held_out[:3], "G1"])
    assert isinstance(grid, Figure) and len(grid.axes) == 4
    with pytest.raises(KeyError, match="scored conditions"):
        ve.pl.shift(screen, perturbation="G999")


@pytest.mark.parametrize("plot", ["shift", "interactions", "perturbations"])
def test_plots_take_an_axes_and_need_a_result(screen, truth, judge, plot):
    with pytest.raises(KeyError, match="Run ve.tl.perturb_response"):
        getattr(ve.pl, plot)(screen)
    judge(screen, 0 * truth)
    ax = plt.subplots()[1]
    assert getattr(ve.pl, plot)(screen, ax=ax) is ax and ax.collections
    ax.figure.canvas.draw()


def test_plots_of_groups(cell_types, judge):
    adata, truth = cell_types
    judge(adata, truth, groupby="cell_type", held_out=[("stimulated", "B")])
    assert ve.pl.shift(adata).get_title() == "stimulated in B"
    assert len(ve.pl.shift(adata, perturbation="stimulated").axes) == 3
    assert ve.pl.shift(adata, perturbation=("stimulated", "T")).get_title() == "stimulated in T, seen"
    assert [label.get_text() for label in ve.pl.perturbations(adata).get_yticklabels()] == ["stimulated in B"]
