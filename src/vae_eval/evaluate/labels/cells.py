"""The labels that an embedding is asked to recover, and the cells on which that is a fair question."""

from dataclasses import dataclass, field

import numpy as np

from vae_eval.data.labels import Labels
from vae_eval.data.names import listing
from vae_eval.evaluate.labels.circularity import EncoderInputs, are_its_clusters, encoder_inputs, is_named_supervised
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.results import Result

LABELS_TRAINED_ON = (
    "The model was trained on the labels of these cells, or may have been, so recovering them would prove nothing. "
    "Split before training (ve.pp.split), and train without the labels of the 'test' cells."
)

_MIN_CLASS_SIZE = 5
_MAX_CLASSES = 1_000
_GIVEN_AWAY = 0.5  # of the errors in guessing a label


@dataclass
class LabelledCells:
    """Labels and masks over `Setup.cells`, for one evaluation.

    `usable` cells take part, but those with `label_seen` in training are never scored. `left_out` counts the
    other cells by the reason.
    """

    labels: Labels
    usable: np.ndarray
    label_seen: np.ndarray
    encoder_inputs: EncoderInputs
    left_out: dict[str, int] = field(default_factory=dict)

    def drop(self, cells: np.ndarray, reason: str) -> None:
        """Leave cells out, and count them."""
        if count := int((cells & self.usable).sum()):
            self.left_out[reason] = count
            self.usable = self.usable & ~cells

    def drop_classes(self, classes: np.ndarray, reason: str) -> None:
        """Leave out the classes of a mask, and name them."""
        classes = classes & (self.sizes(self.usable) > 0)
        self.drop(classes[self.labels.codes], f"{reason} ({listing(self.labels.names[classes])})")

    def sizes(self, cells: np.ndarray) -> np.ndarray:
        """Count the usable ones among these cells by class."""
        return np.bincount(self.labels.codes[cells & self.usable], minlength=len(self.labels.names))

    def report(self, result: Result, n_scored: int) -> None:
        """Write down how many cells were scored, and which were not."""
        result.params |= {"n_scored": n_scored, "left_out": dict(self.left_out)}
        if self.left_out:
            reasons = "; ".join(f"{count:,} {reason}" for reason, count in self.left_out.items())
            result.notes["left_out"] = f"Cells left out: {reasons}."
        if n_seen := int((self.label_seen & self.usable).sum()):
            result.notes["revealed"] = (
                f"{n_seen:,} cells are not scored, as the model may have trained on their labels."
            )


def labelled_cells(setup: Setup, result: Result) -> LabelledCells | None:
    """Choose the cells whose labels can be used. Returns `None` if there is no label column."""
    key = result.params["label_key"] = setup.label_key
    if key is None or setup.labels is None:
        return None
    check_classes(setup)
    labels = Labels(setup.labels.codes[setup.cells], setup.labels.names)
    cells = LabelledCells(
        labels, np.ones(len(setup.cells), bool), setup.labels_seen, encoder_inputs(setup, labels.codes)
    )
    cells.drop(setup.ood[setup.cells], "marked 'ood'")
    cells.drop(labels.codes < 0, "unlabelled")
    small = cells.sizes(cells.usable) < _MIN_CLASS_SIZE
    cells.drop_classes(small, f"in classes of fewer than {_MIN_CLASS_SIZE} cells")
    if len(setup.cells) == setup.data.n_obs:
        _require_two_classes(setup, small)

    if setup.model is not None and any(covariate.key == key for covariate in setup.model.covariates):
        result.notes["covariate"] = (
            f"The model is given obs[{key!r}] as a covariate, so its latent has no need to hold these labels."
        )
    result.params["labels_are_clusters"] = are_its_clusters(setup)
    given = cells.encoder_inputs
    if given.keys:
        result.params["encoder_reads_labels"] = given.predictability >= _GIVEN_AWAY
        result.notes["covariate"] = (
            f"The encoder is given {listing(given.keys)}, which by itself removes {given.predictability:.0%} of the "
            "errors in guessing these labels. The probe gives it to the PCA too."
        )
    # Whether recovering the labels would prove nothing. Such scores earn no pass, and no rank in a comparison.
    result.params["labels_in_doubt"] = bool(
        result.params["labels_are_clusters"]
        or result.params.get("encoder_reads_labels")
        or (is_named_supervised(setup) and setup.split_key is None)
    )
    if result.params["labels_are_clusters"]:
        result.notes["circular"] = (
            f"obs[{key!r}] follows the clusters of this very embedding, so recovering it is no evidence of quality."
        )
    elif is_named_supervised(setup):
        result.notes["labels_seen"] = (
            f"By its name, {setup.use_rep!r} was trained on labels, and then recovering them proves nothing. Pass the "
            "model itself, or as split_key a column whose 'test' cells had their labels hidden."
        )
    return cells


def check_classes(setup: Setup) -> None:
    """Refuse labels that cannot be scored, before any costly work."""
    key, labels = setup.label_key, setup.labels
    if labels is None:
        return
    if len(labels.names) < 2:
        content = f"only one class, {listing(labels.names)}" if len(labels.names) else "no labels"
        raise ValueError(f"obs[{key!r}] holds {content}. Pass a label_key with at least two classes.")
    small = labels.sizes < _MIN_CLASS_SIZE
    if (n_classes := (~small).sum()) > _MAX_CLASSES:
        raise ValueError(f"obs[{key!r}] has {n_classes:,} classes, over the limit of {_MAX_CLASSES:,}. Merge some.")
    _require_two_classes(setup, small)


def _require_two_classes(setup: Setup, small: np.ndarray) -> None:
    """Refuse the user's own choice of column. One that we chose only leaves the scores undefined."""
    if (~small).sum() < 2 and "label_key" not in setup.notes:
        raise ValueError(
            f"Fewer than two of the {len(small):,} classes in obs[{setup.label_key!r}] have {_MIN_CLASS_SIZE} usable "
            "cells or more. Pass a label_key with larger classes, such as cell types."
        )


def why_no_labels(setup: Setup) -> str:
    """Say what to pass where no labels were found, naming any column that was passed over."""
    advice = "No column of cell types was found. Pass label_key, the obs column that names each cell's type."
    return f"{advice} {setup.notes.get('label_key', '')}".strip()


def require_labels(setup: Setup) -> Setup:
    """Refuse a call without labels, for a tool that has nothing else to do."""
    if setup.label_key is None:
        raise ValueError(why_no_labels(setup))
    return setup
