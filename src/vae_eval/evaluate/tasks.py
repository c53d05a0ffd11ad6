"""The table of what the gates run. A task's gate is that of its rules, under the same name in `protocol.rules`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vae_eval.evaluate.alignment.evaluation import align
from vae_eval.evaluate.differential.evaluation import differential
from vae_eval.evaluate.integration.mixing import capped_mixing
from vae_eval.evaluate.intrinsic.evaluation import intrinsic
from vae_eval.evaluate.intrinsic.training import training
from vae_eval.evaluate.labels.cluster import cluster
from vae_eval.evaluate.labels.probe import probe
from vae_eval.evaluate.mapping.cells import has_query
from vae_eval.evaluate.mapping.evaluation import mapping
from vae_eval.evaluate.misfit.evaluation import sampled_misfit
from vae_eval.evaluate.molecules.cells import sample_cells as molecule_samples
from vae_eval.evaluate.molecules.evaluation import molecules
from vae_eval.evaluate.perturbation.response import perturb_response
from vae_eval.evaluate.setup.holdout.claimed import Holdout
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.protocol import alignment, integration, labels, misfit, perturbation
from vae_eval.protocol import differential as differential_checks
from vae_eval.protocol import intrinsic as intrinsic_checks
from vae_eval.protocol import mapping as mapping_checks
from vae_eval.protocol import molecules as molecule_checks
from vae_eval.protocol import training as training_checks
from vae_eval.protocol.judge import Check
from vae_eval.results import Result


@dataclass(frozen=True)
class Task:
    """An evaluation, and how it is judged.

    Attributes
    ----------
    name
        Its key in `verdict.parts`, and in the table of rules.
    checks
        Called with the judge, its result, and by keyword the results of the tasks that it `reads`, if they ran.
    samples
        The cells that it reads beside `setup.cells`, so that one pass over data on disk can gather them too.
    explains_failure
        Whether it runs although an earlier gate failed, since it may show why.
    """

    name: str
    evaluate: Callable[[Setup], Result]
    checks: Callable[..., list[Check]]
    applies: Callable[[Setup], bool] = lambda setup: True
    reads: tuple[str, ...] = ()
    samples: Callable[[Setup, Holdout], tuple[np.ndarray, ...]] = lambda setup, holdout: ()
    explains_failure: bool = False


TASKS = [
    Task("training", training, training_checks.checks),
    Task("intrinsic", intrinsic, intrinsic_checks.checks),
    Task("misfit", sampled_misfit, misfit.checks),
    Task("probe", probe, labels.probe_checks),
    Task("cluster", cluster, labels.cluster_checks),
    Task("mixing", capped_mixing, integration.checks, lambda setup: setup.batch_key is not None),
    Task("molecules", molecules, molecule_checks.checks, reads=("mixing",), samples=molecule_samples),
    Task("differential", functools.partial(differential, criticism=False), differential_checks.checks),
    Task("mapping", mapping, mapping_checks.checks, has_query, explains_failure=True),
    Task("perturb_response", perturb_response, perturbation.checks, lambda setup: setup.screen is not None),
    Task("align", align, alignment.checks, lambda setup: len(setup.inputs.matrices) > 1),
]
