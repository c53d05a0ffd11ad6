"""Decide which conditions are held out, which were trained on, and whether any is both."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from vae_eval.data.labels import Labels, encode
from vae_eval.data.names import listing, obs_column
from vae_eval.data.perturbations import (
    MOST_CONDITIONS,
    Control,
    Perturbations,
    Targets,
    name_of,
    read_held_out,
    read_perturbations,
)
from vae_eval.evaluate.setup.cache import Cache
from vae_eval.evaluate.setup.training_cells import trained_on
from vae_eval.metrics.perturbation.baselines import Conditions
from vae_eval.metrics.perturbation.summing import check_size

SEEN = "seen"


@dataclass(frozen=True)
class ScreenKeys:
    """The arguments that describe a perturbation screen, as in `tl.perturb_response`."""

    perturbation_key: str
    control: Control = None
    held_out: Sequence[object] | None = None
    groupby: str | None = None
    sep: str | None = None
    extrapolates: bool = False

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
    def of(cls, perturbations: Perturbations, groups: Labels | None, genes: pd.Index) -> "Design":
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

    def listing(self, rows: np.ndarray) -> str:
        """Name the first few of these conditions."""
        return listing(key if self.groups is None else " in ".join(key) for key in self.index[rows])

    def any_cell(self, cells: np.ndarray) -> np.ndarray:
        """Mark the conditions that hold one of the masked cells."""
        return np.bincount(self.codes[cells] + 1, minlength=len(self.conditions) + 1)[1:] > 0


@dataclass(frozen=True)
class Roles:
    """Masks over the conditions. One in neither `held_out` nor `seen` takes no part.

    Attributes
    ----------
    leaked
        Called held out, but trained on. They count as seen.
    checked
        Whether the model's own record was there to find leaks.
    spellings
        The labels, as they are spelled, that the model is known or taken to have been trained on.
    """

    held_out: np.ndarray
    seen: np.ndarray
    leaked: np.ndarray
    checked: bool
    spellings: frozenset[str]
    source: str

    def kinds(self, design: Design) -> np.ndarray:
        """Say of each condition how new it is to the model."""
        trained = {targets for targets, seen in zip(design.conditions.targets, self.seen, strict=True) if seen}
        genes = set().union(*trained)

        def kind(targets: Targets) -> str:
            n_seen = len(genes.intersection(targets))
            if targets in trained:
                return "seen in other groups"
            return "unseen single" if len(targets) == 1 else f"{n_seen}/{len(targets)} seen"

        kinds = np.array([kind(targets) for targets in design.conditions.targets], object)
        return np.where(self.held_out, kinds, np.where(self.seen, SEEN, "unused"))


def held_out_cells(cache: Cache, screen: ScreenKeys, split_key: str | None) -> np.ndarray:
    """Mark the cells of the held-out conditions, which all other checks must skip."""
    design = Design.of(*screen.read(cache), (cache.model or cache.inputs.model).modalities[0].features)
    return np.append(find_roles(cache, design, screen, split_key, None).held_out, False)[design.codes]


def find_roles(
    cache: Cache, design: Design, screen: ScreenKeys, split_key: str | None, predicted: np.ndarray | None
) -> Roles:
    """Take the held-out conditions from `held_out`, the split or the model's record, else the `predicted` ones."""
    split = cache.split(split_key)
    split = np.full(cache.data.n_obs, "") if split is None else split
    record = trained_on(cache)
    has_record = record is not None and bool(record[0].any())
    train = record[0] if record is not None and has_record else split == "train"
    trained, ood = design.any_cell(train), design.any_cell(split == "ood")
    untrained = ~trained & train.any()
    if screen.held_out is not None:
        naming, conditions = design.perturbations.naming, design.conditions
        called = read_held_out(screen.held_out, naming, conditions.targets, conditions.groups, design.groups)
        source = "held_out"
    elif ood.any():
        called, source = ood, "the 'ood' cells of the split"
        partly = np.flatnonzero(ood & design.any_cell(split == "train"))
        if len(partly):
            raise ValueError(
                f"The split marks only some cells of {design.listing(partly)} as 'ood', and others as 'train'. If they "
                "were held out in some cell types, pass that column as groupby; otherwise hold out whole conditions."
            )
    elif has_record:
        called, source = untrained, "the model's record of its training cells"
    elif (untrained & design.any_cell(split == "test")).any() or predicted is None:
        called, source = untrained & design.any_cell(split == "test"), "the split, as those with no 'train' cell"
    else:
        called, source = predicted, "the predictions, all of which were taken to be for unseen conditions"

    spellings, recorded = _record(cache, design, screen.perturbation_key)
    leaked = np.zeros(len(called), bool)
    if cache.model is not None:
        # A label alone shows a leak only if it is held out in every group.
        kept = {targets for targets, out in zip(design.conditions.targets, called, strict=True) if not out}
        shown = recorded - kept
        leaked = called & (trained | [targets in shown for targets in design.conditions.targets])
    seen = leaked | ~(called | ood | untrained)
    if not spellings:
        used = train if train.any() else np.append(seen, True)[design.codes]
        spellings = frozenset(design.perturbations.labels.take(np.flatnonzero(used)).names)
    checked = has_record or bool(recorded)
    return Roles(called & ~leaked, seen, leaked, checked, spellings, f"The held-out conditions come from {source}.")


def _record(cache: Cache, design: Design, key: str) -> tuple[frozenset[str], frozenset[Targets]]:
    """Return the labels and the perturbations that the model itself records, which needs none of its cells here."""
    if cache.model is None:
        return frozenset(), frozenset()
    from vae_eval.models.counterfactual import TargetSets, conditioning  # imports torch

    covariate = conditioning(cache.model, key)
    training = cache.model.training
    if isinstance(covariate, TargetSets):
        return frozenset(), covariate.trained
    if training.data is None:
        return frozenset(), frozenset()
    spellings = frozenset(encode(obs_column(training.data, key).iloc[training.rows], most=MOST_CONDITIONS).names)
    return spellings, frozenset(map(design.perturbations.naming.targets, spellings))
