"""`pp.split`."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from vae_eval._call import one_call
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data, set_obs
from vae_eval.data.labels import encode
from vae_eval.data.names import obs_column
from vae_eval.data.splits import SPLIT_COLUMN, assign_test, split_to_replace


@shared_params
@one_call()
def split(
    adata: Data,
    *,
    test_size: float = 0.2,
    stratify: str | Sequence[str] | None = None,
    group_key: str | None = None,
    key_added: str = SPLIT_COLUMN,
    rng: int | np.random.Generator | None = 0,
) -> None:
    """Hold out cells before training, so that the model can be judged on cells that it has not seen.

    Parameters
    ----------
    adata
        An AnnData or MuData.
    test_size
        The share of cells to hold out or, with `group_key`, the share of groups.
    stratify
        One or more `obs` columns, such as the cell type, whose levels each give that share.
    group_key
        An `obs` column, such as the donor, whose groups stay whole. A group's stratum is its most frequent one.
    key_added
        The `obs` column to write. An earlier split there is replaced, and any other content is refused.
    {rng}

    Returns
    -------
    Nothing. `adata.obs["split"]` is set to `train` or `test`; cells already marked `ood` stay so.

    Examples
    --------
    >>> ve.pp.split(adata, stratify="cell_type")
    >>> train = adata[adata.obs["split"] == "train"].copy()
    """

    def codes(key: str) -> np.ndarray:
        return encode(obs_column(adata, key), f"values of obs[{key!r}]").codes[in_distribution]

    earlier = split_to_replace(adata, key_added)
    in_distribution = np.ones(adata.n_obs, bool) if earlier is None else earlier != "ood"
    generator = np.random.default_rng(rng)
    strata = np.zeros(in_distribution.sum(), int)
    for key in [stratify] if isinstance(stratify, str) else stratify or ():
        strata = np.unique(np.column_stack([strata, codes(key)]), axis=0, return_inverse=True)[1].ravel()
    if group_key is None:
        test = assign_test(adata.obs_names[in_distribution], test_size, generator, strata)
    else:
        groups = encode(obs_column(adata, group_key)[in_distribution], f"values of obs[{group_key!r}]")
        if (groups.codes < 0).any():
            raise ValueError(
                f"obs[{group_key!r}] is missing for {(groups.codes < 0).sum():,} cells. Fill it or drop them."
            )
        group_strata = pd.crosstab(groups.codes, strata).to_numpy().argmax(axis=1)
        test = assign_test(pd.Index(groups.names), test_size, generator, group_strata)[groups.codes]
    if not test.any():
        unit = "cells" if group_key is None else f"groups in obs[{group_key!r}]"
        raise ValueError(f"Nothing can be held out: that takes two {unit} in one stratum. Drop stratify or group_key.")
    roles = np.full(adata.n_obs, "ood", dtype=object)
    roles[in_distribution] = np.where(test, "test", "train")
    set_obs(adata, key_added, pd.Categorical(roles))
