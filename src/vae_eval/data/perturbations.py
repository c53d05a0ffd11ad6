"""Reduce perturbation labels, however they are spelled, to sets of targets. The empty set is the control."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from vae_eval.data.guides import guide_targets, guides_message, read_targets
from vae_eval.data.labels import MAX_LEVELS, Labels, encode
from vae_eval.data.names import listing, unknown_key

Targets = tuple[str, ...]
Control = str | int | Sequence[str] | None

MOST_CONDITIONS = 100_000

_CELLS_PER_LABEL = 4
_CONTROL = re.compile(r"ctrl|control|non[-_ ]?targeting|nt|ntc|negctrl\d*", re.IGNORECASE)
_CONTROL_LIKE_GENE = "CTRL"
# Never "-", which gene names hold (HLA-A, NKX2-1).
_OTHER_SEPARATORS = re.compile(r"(_+|\s*[|,;&/]\s*)")
# These also occur inside names, so a label is never split at them unasked.
_DOUBTFUL_SEPARATORS = re.compile(r"\s+(?:and|x)\s+|\W+")
_MOST_PIECES = 15


@dataclass(frozen=True)
class Naming:
    """How one screen spells its perturbations.

    Attributes
    ----------
    controls
        The labels, and parts of labels, that stand for no target.
    known
        Names that are one target: genes, and labels that cannot be split.
    guides
        The label of each guide's target, where the labels are guides.
    """

    controls: frozenset[str]
    known: frozenset[str]
    sep: str | None = None
    guides: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, labels: Iterable[str], genes: Iterable[str], control: Control, sep: str | None) -> Naming:
        """Learn the spelling from a screen's labels. A given `control` wins over the customary names."""
        if sep is not None and (not isinstance(sep, str) or not sep):
            raise ValueError(f"sep must be the text between two targets, such as '+', not {sep!r}.")
        labels = list(labels)
        if control is not None:
            controls = set(map(text_of, np.atleast_1d(np.asarray(control, object))))
        else:
            controls = {label for label in labels if _CONTROL.fullmatch(label)}
            if _CONTROL_LIKE_GENE in controls and len(controls) > 1:
                raise ValueError(
                    f"The labels {listing(sorted(controls))} all look like controls, but {_CONTROL_LIKE_GENE} is also "
                    "a gene. Name the controls with control=."
                )
        parts = {part for label in labels for part in _plain_parts(label, sep)}
        simple = {p for p in parts if sep is not None or _CONTROL.fullmatch(p) or not _OTHER_SEPARATORS.search(p)}
        # A part that looks like a control, and is no label by itself, only fills the place of a second guide.
        fillers = {part for part in parts.difference(labels) - {_CONTROL_LIKE_GENE} if _CONTROL.fullmatch(part)}
        known = (simple - fillers).union(gene for gene in genes if gene in parts or not _CONTROL.fullmatch(gene))
        # A name such as "IFN_beta", with no known name inside it, is one target, and may be part of a longer label.
        for part in sorted(parts - simple, key=len):
            if not _holds_a_name(_OTHER_SEPARATORS.split(part), known, controls):
                known.add(part)
        return cls(frozenset(controls), frozenset(known), sep)

    def targets(self, label: str) -> Targets:
        """Return the sorted targets of a label."""
        label = self.guides.get(label, label)
        parts = [label] if label in self.controls or label in self.known else _plain_parts(label, self.sep)
        targets = {target for part in parts for target in self._read(part, label)}
        return tuple(sorted(target for target in targets if not self._is_control(target)))

    def _is_control(self, part: str) -> bool:
        return part in self.controls or (part not in self.known and _CONTROL.fullmatch(part) is not None)

    def _is_known(self, part: str) -> bool:
        return part in self.known or self._is_control(part)

    def _read(self, part: str, label: str) -> Iterable[str]:
        """Split at another separator if that leaves only known names, in only one way."""
        pieces = _OTHER_SEPARATORS.split(part)
        if self.sep is not None or self._is_known(part) or len(pieces) > _MOST_PIECES:
            return [part]
        readings = self._readings(pieces)
        if len(readings) == 1:
            return readings.pop()
        if not readings and not _holds_a_name(pieces, self.known, self.controls):
            return [part]
        raise _ambiguous(label, pieces[1])

    def _readings(self, pieces: list[str]) -> set[frozenset[str]]:
        if not pieces:
            return {frozenset()}
        heads = ((end, "".join(pieces[:end])) for end in range(1, len(pieces) + 1, 2))
        return {
            rest | {head} for end, head in heads if self._is_known(head) for rest in self._readings(pieces[end + 1 :])
        }


@dataclass(frozen=True)
class Perturbations:
    """Each cell's label as it is spelled, and the targets of each spelling."""

    labels: Labels
    targets: list[Targets]
    naming: Naming

    @property
    def is_control(self) -> np.ndarray:
        """Mark the control cells. A cell with no label is none."""
        return np.array([not targets for targets in self.targets] + [False])[self.labels.codes]

    @property
    def by_guide(self) -> bool:
        """Whether the labels are guides, which `naming` maps to their targets."""
        return any(guide != target for guide, target in self.naming.guides.items())

    def apparent_guides(self, genes: pd.Index) -> dict[str, str]:
        """Map the targets that look like sibling guides to their gene, unless the guides' targets were given."""
        return {} if self.naming.guides else guide_targets(sorted(set().union(*self.targets)), set(genes))

    def conditions(self, groups: Labels | None) -> tuple[list[Targets], np.ndarray, np.ndarray]:
        """List the targets and group of each perturbation in each group, and give each cell its place in the list.

        That is -1 for controls, and for cells with no label or no group.
        """
        distinct = sorted(set(self.targets) - {()})
        place = {targets: i for i, targets in enumerate(distinct)}
        codes = np.array([place.get(targets, -1) for targets in self.targets] + [-1])[self.labels.codes]
        if groups is None:
            return distinct, np.zeros(len(distinct), int), codes
        inside = (codes >= 0) & (groups.codes >= 0)
        used, places = np.unique(codes[inside] * len(groups.names) + groups.codes[inside], return_inverse=True)
        codes[~inside] = -1
        codes[inside] = places
        perturbations, in_group = np.divmod(used, max(1, len(groups.names)))
        return [distinct[i] for i in perturbations], in_group, codes


def most_labels(n_cells: int) -> int:
    """Say how many perturbation labels so many cells may have. Labels that few cells share are barcodes."""
    return max(MAX_LEVELS, min(MOST_CONDITIONS, n_cells // _CELLS_PER_LABEL))


def read_perturbations(
    values: pd.Series,
    genes: pd.Index,
    where: str,
    control: Control,
    sep: str | None,
    *,
    needs_control: bool = True,
    guide_values: pd.Series | None = None,
) -> Perturbations:
    """Read a column of labels; `where` names it in errors. If they are guides, `guide_values` has their targets."""
    labels = encode(values, f"values of {where}", most=most_labels(len(values)) if needs_control else MOST_CONDITIONS)
    names = genes.astype(str).tolist()
    guides = {} if guide_values is None else read_targets(labels, guide_values, "The column of targets")
    if control is not None:
        control = [guides.get(label, label) for label in map(text_of, np.atleast_1d(np.asarray(control, object)))]
    spelled = {str(guides.get(label, label)) for label in labels.names}
    naming = replace(Naming.of(spelled, names, control, sep), guides=guides)
    try:
        targets = [naming.targets(label) for label in labels.names]
        if sep is None:
            _refuse_hidden_combinations(set().union(*targets), set(names), naming.controls)
    except ValueError as error:
        if not guides and (apparent := guide_targets(labels.names, set(names))):
            raise ValueError(guides_message(apparent)) from error
        raise
    if needs_control and () not in targets:
        if control is not None:
            raise unknown_key(control[0], f"{where}, so there are no control cells", labels.names)
        raise ValueError(
            f"No label in {where} looks like a control ({listing(labels.names)}). Name the unperturbed cells' "
            "label with control= or, if each row is already a shift, pass values='shifts' to ve.tl.perturb_response."
        )
    if not any(targets):
        raise ValueError(f"{where} holds no perturbation other than the control. Pass data with perturbed cells.")
    return Perturbations(labels, targets, naming)


def entries_of(held_out: Iterable, groups: Labels | None) -> list:
    """List the entries of `held_out`, which may also be one label or one (perturbation, group) pair."""
    is_pair = (
        groups is not None and isinstance(held_out, tuple) and len(held_out) == 2 and held_out[1] in list(groups.names)
    )
    return [held_out] if is_pair or isinstance(held_out, str) or not isinstance(held_out, Iterable) else list(held_out)


def read_held_out(
    held_out: Iterable, naming: Naming, targets: list[Targets], in_group: np.ndarray, groups: Labels | None
) -> np.ndarray:
    """Mark the conditions that `held_out` lists: labels, meaning every group, or (perturbation, group) pairs."""
    rows: dict[Targets, list[int]] = {}
    for row, members in enumerate(targets):
        rows.setdefault(members, []).append(row)
    chosen = np.zeros(len(targets), bool)
    for entry in entries_of(held_out, groups):
        pair = isinstance(entry, tuple | list | np.ndarray)
        if pair and (groups is None or len(entry) != 2):
            raise ValueError(
                f"held_out holds {entry!r}. List labels, or (perturbation, group) pairs together with groupby."
            )
        label = text_of(entry[0] if pair else entry)
        members = naming.targets(label)
        if not members:
            raise ValueError(f"held_out holds {label!r}, which is the control. List perturbations only.")
        if members not in rows:
            raise unknown_key(label, "the perturbations, so it cannot be held out", map(name_of, rows))
        matches = np.array(rows[members])
        if pair and groups is not None:
            present = groups.names[in_group[matches]]
            if text_of(entry[1]) not in list(present):
                raise unknown_key(entry[1], f"the groups that have {label!r} cells", present)
            matches = matches[present == text_of(entry[1])]
        chosen[matches] = True
    if not chosen.any():
        raise ValueError("held_out is empty. List the held-out perturbations, or leave it out to use the split.")
    return chosen


def text_of(label: object) -> str:
    """Spell one label as `encode` does."""
    return label.strip() if isinstance(label, str) else "".join(encode([label]).names)


def name_of(targets: Targets) -> str:
    """Spell a perturbation in the package's own way."""
    return "+".join(targets)


def _refuse_hidden_combinations(targets: set[str], genes: set[str], controls: Container[str]) -> None:
    """Ask about a target that consists of other names, such as "A:B". Read as one, it has no additive baseline."""
    splits = [
        (target, sep, target.split(sep))
        for target in sorted(targets - genes)
        for sep in dict.fromkeys(_DOUBTFUL_SEPARATORS.findall(target))
    ]
    names = targets | genes
    for _, _, parts in splits:  # "A:ctrl" shows that A is a name
        if any(part in controls for part in parts):
            names.update(part for part in parts if part not in controls)
    for target, sep, parts in splits:
        if all(part in names and not part.isdigit() for part in parts):
            raise _ambiguous(target, sep)


def _ambiguous(label: str, sep: str) -> ValueError:
    return ValueError(
        f"The label {label!r} is ambiguous: it may be one perturbation, or several joined by {sep!r}. "
        f"Pass sep={sep!r} to split it there, or sep='+' to keep it whole. Labels joined by '+' need no sep."
    )


def _holds_a_name(pieces: list[str], known: Container[str], controls: Container[str]) -> bool:
    """Say whether some run of a label's pieces is a target or a control. Bare numbers are no evidence."""
    ends = range(1, min(len(pieces), _MOST_PIECES) + 1, 2)
    runs = ("".join(pieces[start:end]) for end in ends for start in range(0, end, 2))
    return any(not run.isdigit() and (run in known or run in controls or _CONTROL.fullmatch(run)) for run in runs)


def _plain_parts(label: str, sep: str | None) -> list[str]:
    parts = [part.strip() for part in label.split(sep or "+")]
    if sep is None and not all(parts):  # as in "CD4+"
        return [label]
    return [part for part in parts if part]
