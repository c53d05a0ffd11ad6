"""Thresholds of the alignment checks."""

from vae_eval.protocol.rule import Rule

RULES: tuple[Rule, ...] = (
    Rule(
        "alignment",
        2,
        "task",
        "Matches cells across modalities better than CCA",
        "FOSCTTM of CCA, fitted on the training cells with as many dimensions, less that of the model. A model that "
        "cannot beat a linear map has not earned its complexity, unless both are near perfect or it transfers "
        "labels better.",
        threshold=0.0,
        flag="no_better_than_baseline",
    ),
    Rule(
        "alignment_margin",
        2,
        "setting",
        "Matches cells no worse than CCA",
        "The gain in FOSCTTM below which alignment fails: a tenth of the way from perfect to chance. CCA is fitted "
        "for matching alone, so a generative model may give a little away.",
        threshold=-0.05,
    ),
    Rule(
        "alignment_near_perfect",
        2,
        "setting",
        "Matches cells almost perfectly",
        "The FOSCTTM below which the model is near perfect: the partner is on average among the nearest 2% of "
        "cells, which leaves CCA no room to be clearly better.",
        "below",
        0.02,
    ),
    Rule(
        "alignment_chance",
        2,
        "setting",
        "Matches cells better than chance",
        "The FOSCTTM above which the modalities count as not aligned, whatever CCA reaches. Chance is 0.5, and this "
        "is a tenth of the way from there to perfect.",
        "below",
        0.45,
    ),
    Rule(
        "cross_prediction",
        2,
        "informs",
        "Predicts one modality from another as well as the cell type does",
        "The share of the squared error of the cell type's mean that the model's prediction removes. That baseline "
        "is told each cell's true type, so only an error that is a tenth larger is remarked on.",
        threshold=-0.1,
    ),
)
