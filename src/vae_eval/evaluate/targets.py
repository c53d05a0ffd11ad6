"""The labels that an embedding is asked to recover, and the cells on which that is a fair question."""

from dataclasses import dataclass, field

import numpy as np

from vae_eval.data.labels import Labels
from vae_eval.data.names import listing
from vae_eval.evaluate.context import Context
from vae_eval.evaluate.holdout import holdout, trained_on
from vae_eval.metrics.agreement import nmi
from vae_eval.metrics.sampling import Sample
from vae_eval.results import Result

_NO_LABELS = "No column of cell types was found. Pass label_key, the obs column that names each cell's type."
LABELS_TRAINED_ON = (
    "The model was trained on the labels of these cells, or may have been, so recovering them would prove nothing. "
    "Split before training (ve.pp.split), and train without the labels of the 'test' cells."
)
MIN_CLASS_SIZE = 5

_MAX_CLASSES = 1_000
_ALIKE_LABELS = 0.25  # the NMI above which training on one column gives another away


@dataclass
class Targets:
    """Labels and masks over `context.cells`.

    `usable` cells take part. Of them, the model was trained on the labels of the `revealed`, so they are never scored.
    `left_out` counts the others by the reason. `drawn` says how many of the data's cells each stands for.
    """

    key: str
    labels: Labels
    usable: np.ndarray
    revealed: np.ndarray
    ood: np.ndarray
    drawn: Sample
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
        if revealed := int((self.revealed & self.usable).sum()):
            result.notes["revealed"] = (
                f"{revealed:,} cells are not scored, as the model may have trained on their labels."
            )


def read_targets(context: Context, label_key: str | None, split_key: str | None, result: Result) -> Targets | None:
    """Choose and check the labels. Returns `None` if none were given or found."""
    key = context.label_key(label_key, result)
    if key is None:
        return None
    everywhere = read_classes(context, key, given=label_key is not None)
    context.ood = holdout(context, split_key).ood
    labels, ood = Labels(everywhere.codes[context.cells], everywhere.names), context.ood[context.cells]
    targets = Targets(key, labels, np.ones(len(ood), bool), revealed_cells(context, key), ood, context.drawn)
    targets.drop(ood, "marked 'ood'")
    targets.drop(labels.codes < 0, "unlabelled")
    small = targets.sizes(targets.usable) < MIN_CLASS_SIZE
    targets.drop_classes(small, f"in classes of fewer than {MIN_CLASS_SIZE} cells")
    if label_key is not None and len(context.cells) == context.data.n_obs:
        _require_two(key, small)
    if context.model is not None and any(covariate.key == key for covariate in context.model.covariates):
        from vae_eval.models.passes import encoder_reads  # imports torch

        told = result.params["encoder_reads_labels"] = encoder_reads(context.inputs, context.cells, key)
        result.notes["covariate"] = (
            f"The model is given obs[{key!r}] as a covariate, so its latent has no need to hold these labels"
            + (", and a high score may only show that the encoder was told them." if told else ".")
        )
    return targets


def read_classes(context: Context, key: str, *, given: bool) -> Labels:
    """Encode the labels of all cells, and refuse those that cannot be scored, before any costly work."""
    labels = context.labels(key, cell_types=True)
    if len(labels.names) < 2:
        held = f"only one class, {listing(labels.names)}" if len(labels.names) else "no labels"
        raise ValueError(f"obs[{key!r}] holds {held}. Pass a label_key with at least two classes.")
    small = labels.sizes < MIN_CLASS_SIZE
    if (n_classes := (~small).sum()) > _MAX_CLASSES:
        raise ValueError(f"obs[{key!r}] has {n_classes:,} classes, over the limit of {_MAX_CLASSES:,}. Merge some.")
    if given:
        _require_two(key, small)
    return labels


def _require_two(key: str, small: np.ndarray) -> None:
    if (~small).sum() < 2:
        raise ValueError(
            f"Fewer than two of the {len(small):,} classes in obs[{key!r}] have {MIN_CLASS_SIZE} usable cells or more. "
            "Pass a label_key with larger classes, such as cell types."
        )


def why_no_labels(result: Result) -> str:
    """Say what to pass where no labels were found, naming any column that was passed over."""
    return f"{_NO_LABELS} {result.notes.get('label_key', '')}".strip()


def require_labels(result: Result) -> Result:
    """Refuse a result for which no labels were found: a tool that is called by itself has nothing else to do."""
    if result.params["label_key"] is None:
        raise ValueError(why_no_labels(result))
    return result


def revealed_cells(context: Context, key: str) -> np.ndarray:
    """Mark the cells on whose labels the model may have trained, under this key or one that tells much the same."""
    names = context.data.obs_names
    revealed = np.zeros(len(names), bool)
    if context.model is None:
        return revealed[context.cells]
    training, record = context.model.training, trained_on(context) if context.model.training.labelled else None
    unproven = ~revealed if record is None else ~record[1]
    for column, cells in training.labelled.items():
        if cells is None:
            seen = unproven
        else:  # a cell that may be a training cell under another name may be a labelled one
            renamed = unproven & ~names.isin(
                cells if training.cells is None else training.cells.append(training.doubtful)
            )
            seen = names.isin(cells) | (renamed if record is not None or not names.isin(cells).any() else False)
        if column != key and column in context.data.obs:
            trained, asked = (context.labels(name, cell_types=True).codes[seen] for name in (column, key))
            if ((trained >= 0) & (asked >= 0)).any() and nmi(trained, asked) < _ALIKE_LABELS:
                continue
        revealed |= seen
    return revealed[context.cells]
