"""`pp.hold_out_perturbations`."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd

from vae_eval._call import one_call
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data, set_obs
from vae_eval.data.guides import guides_message
from vae_eval.data.labels import encode
from vae_eval.data.names import listing, obs_column, unknown_key
from vae_eval.data.perturbations import Control, Targets, name_of, read_held_out, read_perturbations
from vae_eval.data.splits import SPLIT_COLUMN, assign_test, split_to_replace

_SCHEMES = ("singles", "doubles", "cell_type")


@shared_params
@one_call()
def hold_out_perturbations(
    adata: Data,
    *,
    perturbation_key: str,
    control: Control = None,
    scheme: Literal["singles", "doubles", "cell_type"] = "singles",
    groupby: str | None = None,
    held_out: Sequence[str | tuple[str, str]] | None = None,
    share: float = 0.3,
    test_size: float = 0.1,
    target_key: str | None = None,
    sep: str | None = None,
    key_added: str = SPLIT_COLUMN,
    rng: int | np.random.Generator | None = 0,
) -> None:
    """Hold out whole conditions before training, so that the model can be asked to predict them.

    Parameters
    ----------
    adata
        An AnnData or MuData.
    perturbation_key, control, sep
        The `obs` column of perturbations, read as in :func:`vae_eval.tl.perturb_response`.
    target_key
        Where the perturbations are guides, the `obs` column of their targets. All guides of a target are then held out
        together. Labels that look like guides are refused without it.
    scheme
        `"singles"`: some targets are held out, with every combination that holds one of them. `"doubles"`:
        some of the combinations whose singles all stay in training. `"cell_type"`: each perturbation is held out in
        some groups of `groupby`, and stays in training in the others.
    groupby
        The `obs` column of cell types, for the scheme `"cell_type"`.
    held_out
        What to hold out, in place of a random choice: labels or, with `groupby`, pairs such as `("IFN", "B")`.
    share
        The share of the targets, the combinations or each perturbation's groups to hold out.
    test_size
        The share of the remaining cells that become `test` cells.
    key_added
        The `obs` column to write. An earlier split there is replaced, and any other content is refused.
    {rng}

    Returns
    -------
    Nothing. `adata.obs["split"]` is `ood` for the held-out conditions, and `train` or `test` for all other cells.

    Examples
    --------
    >>> ve.pp.hold_out_perturbations(screen, perturbation_key="perturbation", scheme="doubles")
    >>> sorted(screen.obs["split"].unique())
    ['ood', 'test', 'train']
    """
    if scheme not in _SCHEMES:
        raise ValueError(str(unknown_key(scheme, "the schemes", _SCHEMES)))
    if (scheme == "cell_type") != (groupby is not None):
        raise ValueError("scheme='cell_type' and groupby go together: pass both, or neither.")
    if not 0 < share < 1:
        raise ValueError(f"share must lie between 0 and 1, such as 0.3, not {share!r}.")
    split_to_replace(adata, key_added)
    rng = np.random.default_rng(rng)
    where = f"obs[{perturbation_key!r}]"
    column = obs_column(adata, perturbation_key)
    # With one row for each label the rows are shifts, which need no control.
    perturbations = read_perturbations(
        column,
        adata.var_names,
        where,
        control,
        sep,
        needs_control=not column.is_unique,
        guide_values=None if target_key is None else obs_column(adata, target_key),
    )
    if guides := perturbations.apparent_guides(adata.var_names):
        raise ValueError(guides_message(guides))
    groups = None if groupby is None else encode(obs_column(adata, groupby), f"obs[{groupby!r}]", cell_types=True)
    targets, in_group, codes = perturbations.conditions(groups)
    names = pd.Index([name_of(members) for members in targets], object)

    if held_out is not None:
        chosen = read_held_out(held_out, perturbations.naming, targets, in_group, groups)
    elif groups is not None:
        with_controls = np.isin(in_group, groups.codes[perturbations.is_control])
        chosen = _choose(names + "|" + groups.names[in_group], with_controls, share, rng, pd.factorize(names)[0])
    else:
        chosen = _choose(names, _candidates(targets, scheme), share, rng)
    if scheme == "singles":
        unseen = {members[0] for members, taken in zip(targets, chosen, strict=True) if taken and len(members) == 1}
        chosen |= np.array([not unseen.isdisjoint(members) for members in targets])
    if not chosen.any() or chosen.all():
        raise ValueError(
            f"The scheme {scheme!r} would hold out {'all' if chosen.any() else 'none'} of the conditions in {where} "
            f"({listing(names)}). It needs two or more singles, doubles with both their singles, or cell types."
        )

    ood = np.append(chosen, False)[codes]
    roles = np.full(adata.n_obs, "ood", dtype=object)
    roles[~ood] = np.where(assign_test(adata.obs_names[~ood], test_size, rng, codes[~ood]), "test", "train")
    set_obs(adata, key_added, pd.Categorical(roles))


def _candidates(targets: list[Targets], scheme: str) -> np.ndarray:
    singles = {members[0] for members in targets if len(members) == 1}
    return np.array(
        [singles.issuperset(members) and (len(members) > 1) == (scheme == "doubles") for members in targets]
    )


def _choose(
    names: pd.Index, candidates: np.ndarray, share: float, rng: np.random.Generator, strata: np.ndarray | None = None
) -> np.ndarray:
    chosen = np.zeros(len(names), bool)
    if candidates.any():
        chosen[candidates] = assign_test(names[candidates], share, rng, None if strata is None else strata[candidates])
    return chosen
