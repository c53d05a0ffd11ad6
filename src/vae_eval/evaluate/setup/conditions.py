"""Decide which conditions are held out, which were trained on, and whether any is both."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from vae_eval.data.guides import guides_message
from vae_eval.data.labels import Labels, encode
from vae_eval.data.names import listing, obs_column
from vae_eval.data.perturbations import (
    MOST_CONDITIONS,
    Control,
    Perturbations,
    Targets,
    entries_of,
    name_of,
    read_held_out,
    read_perturbations,
    text_of,
)
from vae_eval.evaluate.setup.cache import Cache
from vae_eval.evaluate.setup.training_cells import trained_on
from vae_eval.metrics.perturbation.baselines import Conditions
from vae_eval.metrics.perturbation.summing import check_size

Folds = str | Mapping[object, Iterable] | Sequence[Iterable]

SEEN = "seen"

_ONE_GROUP_AT_A_TIME = (
    ". Each group was taken to be left out in turn, so that its baselines use all other groups. If one model was "
    "trained without all of them, pass them as one fold in folds=, or mark them as 'ood' in the split"
)


@dataclass(frozen=True)
class ScreenKeys:
    """The arguments that describe a perturbation screen, as in `tl.perturb_response`."""

    perturbation_key: str
    control: Control = None
    held_out: Sequence[object] | None = None
    groupby: str | None = None
    sep: str | None = None
    extrapolates: bool = False
    target_key: str | None = None
    folds: Folds | None = None

    def read(self, cache: Cache, *, needs_control: bool = True) -> tuple[Perturbations, Labels | None]:
        """Return each cell's perturbation and group."""
        key = self.perturbation_key
        if self.groupby == key:
            raise ValueError("groupby names the perturbations' own column. Pass the cell types, or leave it out.")
        perturbations = read_perturbations(
            obs_column(cache.data, key),
            cache.data.var_names,
            f"obs[{key!r}]",
            self.control,
            self.sep,
            needs_control=needs_control,
            guide_values=None if self.target_key is None else obs_column(cache.data, self.target_key),
        )
        return perturbations, None if self.groupby is None else cache.labels(self.groupby, cell_types=True)


@dataclass(frozen=True)
class Design:
    """The conditions of a screen, and each cell's place among them (-1 for controls and unlabelled cells)."""

    perturbations: Perturbations
    groups: Labels | None
    conditions: Conditions
    codes: np.ndarray
    genes: pd.Index

    @classmethod
    def of(cls, perturbations: Perturbations, groups: Labels | None, genes: pd.Index) -> Design:
        """Find the conditions. Where a gene's name is repeated, the first counts as the target."""
        targets, in_group, codes = perturbations.conditions(groups)
        if not targets:
            raise ValueError("No perturbed cell has a group. Fill the groupby column, or leave groupby out.")
        if len(targets) > MOST_CONDITIONS:
            raise ValueError(
                f"The perturbations and groups make {len(targets):,} conditions, and the limit is {MOST_CONDITIONS:,}. "
                "Check that groupby holds cell types, or score a few groups at a time."
            )
        check_size(len(targets), len(genes))
        targeted = np.flatnonzero(genes.isin(set().union(*targets)) & ~genes.duplicated())
        columns = dict(zip(genes[targeted], targeted.tolist(), strict=True))
        return cls(perturbations, groups, Conditions(targets, in_group, columns), codes, genes)

    @property
    def n_groups(self) -> int:
        """The number of groups; without `groupby` all cells form one."""
        return 1 if self.groups is None else len(self.groups.names)

    @functools.cached_property
    def control_groups(self) -> np.ndarray:
        """Each control cell's group, and -1 for all other cells."""
        return np.where(self.perturbations.is_control, 0 if self.groups is None else self.groups.codes, -1)

    @functools.cached_property
    def index(self) -> pd.Index:
        """The conditions by perturbation and, with `groupby`, by group."""
        names = pd.Index([name_of(targets) for targets in self.conditions.targets], object, name="perturbation")
        if self.groups is None:
            return names
        return pd.MultiIndex.from_arrays(
            [names, self.groups.names[self.conditions.groups]], names=[names.name, "group"]
        )

    @functools.cached_property
    def bulk_codes(self) -> np.ndarray:
        """Each cell's pseudobulk: the conditions come first, and then the controls of each group."""
        return np.where(self.control_groups >= 0, len(self.conditions) + self.control_groups, self.codes).astype(int)

    @property
    def control_rows(self) -> np.ndarray:
        """The pseudobulk of each condition's controls."""
        return len(self.conditions) + self.conditions.groups

    def with_only(self, kept: np.ndarray) -> Design:
        """Keep the masked conditions, and take the cells of the others as unlabelled."""
        places = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1)
        return replace(self, conditions=self.conditions[np.flatnonzero(kept)], codes=places[self.codes])

    def places(self, labels: Labels, groups: np.ndarray) -> np.ndarray:
        """Give other cells, with these labels and group codes, their `bulk_codes`."""
        places = self.conditions.places() | {((), g): len(self.conditions) + g for g in range(self.n_groups)}
        table = np.full((len(labels.names) + 1, self.n_groups + 1), -1)
        for row, targets in enumerate(map(self.perturbations.naming.targets, labels.names)):
            table[row, :-1] = [places.get((targets, group), -1) for group in range(self.n_groups)]
        return table[labels.codes, groups]

    def select(self, entries: Iterable) -> np.ndarray:
        """Mark the conditions that a list of labels, or of (perturbation, group) pairs, names."""
        conditions = self.conditions
        return read_held_out(entries, self.perturbations.naming, conditions.targets, conditions.groups, self.groups)

    def listing(self, rows: np.ndarray) -> str:
        """Name the first few of these conditions."""
        return listing(key if self.groups is None else " in ".join(key) for key in self.index[rows])

    def any_cell(self, cells: np.ndarray) -> np.ndarray:
        """Mark the conditions that hold one of the masked cells."""
        return np.bincount(self.codes[cells] + 1, minlength=len(self.conditions) + 1)[1:] > 0


@dataclass(frozen=True)
class PredictedLabels:
    """Each predicted row's label, its condition (see `Design.places`), and its fold if the predictions give it."""

    labels: Labels
    places: np.ndarray
    folds: Labels | None = None


@dataclass(frozen=True)
class Roles:
    """Masks over the conditions. One in neither `held_out` nor `seen` takes no part.

    Attributes
    ----------
    folds
        The fold of each held-out condition, and -1 for the others. A fold is trained on all other folds.
    leaked, leak
        Those that are called held out but were trained on, which count as seen; and what shows that.
    evidence
        What was there to find leaks in, if anything.
    spellings
        The labels, as they are spelled, that the model is known or taken to have been trained on.
    """

    held_out: np.ndarray
    seen: np.ndarray
    folds: np.ndarray
    leaked: np.ndarray
    leak: str
    evidence: Literal["record", "split", ""]
    spellings: frozenset[str]
    source: str

    def training(self, fold: int) -> np.ndarray:
        """Mark the conditions that the predictions of a fold were trained on."""
        return self.seen | (self.held_out & (self.folds != fold))

    def kinds(self, design: Design) -> np.ndarray:
        """Say of each condition how new it is to the model."""
        kinds = np.where(self.seen, SEEN, "unused").astype(object)
        for fold in np.unique(self.folds[self.held_out]):
            trained = set(itertools.compress(design.conditions.targets, self.training(fold)))
            genes = set().union(*trained)
            for row in np.flatnonzero(self.folds == fold):
                targets = design.conditions.targets[row]
                if targets in trained:
                    kinds[row] = "seen in other groups"
                elif len(targets) == 1:
                    kinds[row] = "unseen single"
                else:
                    kinds[row] = f"{len(genes.intersection(targets))}/{len(targets)} seen"
        return kinds


def held_out_cells(cache: Cache, screen: ScreenKeys, split_key: str | None) -> np.ndarray:
    """Mark the cells of the held-out conditions, which all other checks must skip."""
    design = Design.of(*screen.read(cache), (cache.model or cache.inputs.model).modalities[0].features)
    return np.append(find_roles(cache, design, screen, split_key, None).held_out, False)[design.codes]


def find_roles(
    cache: Cache, design: Design, screen: ScreenKeys, split_key: str | None, predicted: PredictedLabels | None
) -> Roles:
    """Take the held-out conditions from the arguments, the split or the model's record, else the `predicted` ones."""
    # One split cannot describe several folds.
    split = cache.split(split_key) if screen.folds is None else None
    split = np.full(cache.data.n_obs, "") if split is None else split
    record = trained_on(cache)
    has_record = record is not None and bool(record[0].any())
    train = record[0] if record is not None and has_record else split == "train"
    trained, ood = design.any_cell(train), design.any_cell(split == "ood")
    untrained = ~trained & train.any()
    folds = None if screen.folds is None else _read_folds(cache, design, screen.folds, predicted)
    listed: list[object] = []
    if screen.held_out is not None:
        listed = entries_of(screen.held_out, design.groups)
        called, source = design.select(listed), "held_out"
    elif folds is not None and not isinstance(screen.folds, str):
        called, source = folds >= 0, "folds"
    elif ood.any():
        called, source = ood, "the 'ood' cells of the split"
        if screen.target_key is None:
            _refuse_partly_held_out(design, np.flatnonzero(ood & design.any_cell(split == "train")))
    elif has_record:
        called, source = untrained, "the model's record of its training cells"
    elif predicted is None or (untrained & design.any_cell(split == "test")).any():
        called, source = untrained & design.any_cell(split == "test"), "the split, as those with no 'train' cell"
    else:
        listed = list(predicted.labels.names)
        called = np.isin(np.arange(len(trained)), predicted.places) & ~trained
        source = "the predictions, all of which were taken to be for unseen conditions"

    spellings, recorded = _record(cache, design, screen.perturbation_key)
    # A label alone shows a leak only if it is held out in every group.
    shown = recorded - set(itertools.compress(design.conditions.targets, ~called))
    leaked = called & (trained | [targets in shown for targets in design.conditions.targets])
    evidence: Literal["record", "split", ""] = "record" if has_record or recorded else "split" if train.any() else ""
    leak = "The model's record shows training on them." if evidence == "record" else "The split marks them as 'train'."
    if folds is None:
        folds = np.zeros(len(called), int)
        if predicted is not None and not train.any() and not ood.any() and _one_group_at_a_time(design, called):
            folds = design.conditions.groups
            source += _ONE_GROUP_AT_A_TIME
    elif (called & (folds < 0)).any():
        raise ValueError(f"folds gives no fold for {design.listing(np.flatnonzero(called & (folds < 0)))}. Add them.")
    seen = ~(called | ood | untrained)
    if screen.target_key is None:
        siblings, why = _apparent_siblings(design, cache.data.var_names, np.where(called, folds, -1), seen)
    else:
        siblings = called & _unlisted_guides(design, listed if evidence == "" else [], split != "ood")
        why = "Other guides of their targets are not held out."
    if siblings.any() and not leaked.any():
        leak = why
    leaked |= siblings
    seen |= leaked
    if not spellings:
        used = train if train.any() else np.append(seen, True)[design.codes]
        spellings = frozenset(design.perturbations.labels.take(np.flatnonzero(used)).names)
    held_out = called & ~leaked
    source = f"The held-out conditions come from {source}."
    return Roles(held_out, seen, np.where(held_out, folds, -1), leaked, leak, evidence, spellings, source)


def _refuse_partly_held_out(design: Design, rows: np.ndarray) -> None:
    if len(rows):
        raise ValueError(
            f"The split marks only some cells of {design.listing(rows)} as 'ood', and others as 'train'. If they "
            "were held out in some cell types, pass that column as groupby; otherwise hold out whole conditions."
        )


def _read_folds(cache: Cache, design: Design, folds: Folds, predicted: PredictedLabels | None) -> np.ndarray:
    """Give each condition its fold, or -1."""
    n = len(design.conditions)
    if predicted is None:
        raise ValueError("folds needs a model for each fold. Pass the predictions of all of them as predictions=.")
    if isinstance(folds, str):
        rows = design.codes if predicted.folds is None else predicted.places
        codes = (predicted.folds or cache.labels(folds)).codes
        inside = (0 <= rows) & (rows < n) & (codes >= 0)
        rows, codes = rows[inside], codes[inside]
    elif isinstance(folds, Iterable):
        members = [np.flatnonzero(design.select(f)) for f in (folds.values() if isinstance(folds, Mapping) else folds)]
        rows = np.concatenate([[], *members]).astype(int)
        codes = np.repeat(np.arange(len(members)), [len(fold) for fold in members])
    else:
        raise TypeError("folds must be the name of a column, or a list with the held-out conditions of each fold.")
    fold_of = np.full(n, -1)
    fold_of[rows] = codes
    if (twice := fold_of[rows] != codes).any():
        raise ValueError(
            f"folds puts {design.listing(np.unique(rows[twice]))} in more than one fold. A fold holds out whole "
            "conditions, each of them once."
        )
    return fold_of


def _one_group_at_a_time(design: Design, called: np.ndarray) -> bool:
    """Say whether the held-out conditions are known perturbations in several groups, or else leave no training."""
    targets = design.conditions.targets
    elsewhere = set(itertools.compress(targets, called)) <= set(itertools.compress(targets, ~called))
    return len(set(design.conditions.groups[called])) > 1 and (elsewhere or bool(called.all()))


def _apparent_siblings(design: Design, genes: pd.Index, folds: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, str]:
    """Mark the held-out conditions whose labels look like guides with a sibling in training, and say so."""
    guides = design.perturbations.apparent_guides(genes)
    leaked = np.zeros(len(seen), bool)
    if not guides:
        return leaked, ""
    conditions = design.conditions
    keys = [name_of(tuple(sorted(guides.get(target, target) for target in ts))) for ts in conditions.targets]
    table = pd.DataFrame({"target": keys, "group": conditions.groups, "fold": folds})[seen | (folds >= 0)]
    leaked[table.index] = table.groupby(["target", "group"])["fold"].transform("nunique") > 1
    return leaked & (folds >= 0), guides_message(guides)


def _unlisted_guides(design: Design, listed: list[object], cells: np.ndarray) -> np.ndarray:
    """Mark the conditions that were listed by some of their guides, while the masked cells hold others."""
    perturbations = design.perturbations
    names = {text_of(entry[0] if isinstance(entry, tuple | list | np.ndarray) else entry) for entry in listed}
    guides = perturbations.naming.guides
    by_guide = {guides[name] for name in names if name in guides} - names
    unlisted = [name not in names and guides.get(name) in by_guide for name in perturbations.labels.names]
    return design.any_cell(cells & np.append(unlisted, False)[perturbations.labels.codes])


def _record(cache: Cache, design: Design, key: str) -> tuple[frozenset[str], frozenset[Targets]]:
    """Return the labels and the perturbations that the model itself records, which needs none of its cells here."""
    if cache.model is None:
        return frozenset(), frozenset()
    from vae_eval.models.counterfactual import TargetSets, conditioning  # imports torch

    covariate = conditioning(cache.model, key)
    training = cache.model.training
    naming = design.perturbations.naming
    if isinstance(covariate, TargetSets):
        by_target = frozenset(naming.targets(name_of(guides)) for guides in covariate.trained if naming.guides)
        return frozenset(), by_target or covariate.trained
    if training.data is None:
        return frozenset(), frozenset()
    spellings = frozenset(encode(obs_column(training.data, key).iloc[training.rows], most=MOST_CONDITIONS).names)
    return spellings, frozenset(map(naming.targets, spellings))
