import itertools

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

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


def test_gene_names_neither_overlap_nor_cross(screen, truth, held_out, judge):
    judge(screen, truth)
    ax = ve.pl.shift(screen, perturbation=held_out[0], n_names=14)
    ax.figure.canvas.draw()
    assert "log1p counts per 10,000" in ax.get_xlabel()

    def turn(a, b, c):
        return np.sign((b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0]))

    for first, second in itertools.combinations(ax.texts, 2):
        assert not Text.get_window_extent(first).overlaps(Text.get_window_extent(second))
        (a, b), (c, d) = ((text.xy, text.xyann) for text in (first, second))
        assert turn(a, b, c) == turn(a, b, d) or turn(c, d, a) == turn(c, d, b)


def test_the_view_of_cells_separates_real_cells_from_controls(halves, judge, held_out):
    real, predicted = halves
    judge(real, real.varm["shifts"].T)
    with pytest.raises(KeyError, match="predicted cells"):
        ve.pl.shift(real, view="cells")
    best = judge(real, predicted).per_perturbation.query("decides")["ceiling_r2"].idxmax()
    control, measured, guessed = (
        c.get_offsets()[:, 0] for c in ve.pl.shift(real, perturbation=best, view="cells").collections
    )
    assert abs(guessed.mean() - measured.mean()) < 0.2 * (measured.mean() - control.mean())
    for score in ("error", "energy_distance", "expression_r2"):
        assert len(ve.pl.perturbations(real, score=score).collections) >= 4
