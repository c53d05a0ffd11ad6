"""Run the protocol, gate by gate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vae_eval.evaluate.context import Context
from vae_eval.evaluate.holdout import holdout
from vae_eval.evaluate.targets import read_classes
from vae_eval.kernels.threads import serial_blas
from vae_eval.metrics.predictability import predictability
from vae_eval.metrics.sampling import scored_size
from vae_eval.protocol import alignment as alignment_checks
from vae_eval.protocol import intrinsic as intrinsic_checks
from vae_eval.protocol import mixing as mixing_checks
from vae_eval.protocol import perturbation as perturbation_checks
from vae_eval.protocol import probe as probe_checks
from vae_eval.protocol import training as training_checks
from vae_eval.protocol.judge import Check, Judge
from vae_eval.protocol.rules import TABLE
from vae_eval.protocol.verdict import conclude, gate_status
from vae_eval.results import Estimate, Result, Verdict

_SMOKE = "The smoke preset uses too few cells to vouch for a model. Run again with preset='default'."


@dataclass(frozen=True)
class Keys:
    """The user's arguments that say what is where in the data."""

    label_key: str | None
    batch_key: str | None
    split_key: str | None
    perturbation_key: str | None
    control: Any
    held_out: Any
    groupby: str | None
    sep: str | None
    extrapolates: bool

    @property
    def screen(self) -> dict[str, Any]:
        """The arguments that describe a perturbation screen."""
        return {
            name: getattr(self, name)
            for name in ("perturbation_key", "control", "held_out", "groupby", "sep", "split_key")
        }


def gates(context: Context, keys: Keys, judge: Judge, *, stop_early: bool) -> Verdict:
    """Evaluate and judge each gate in turn. The verdict owns the results as its parts."""
    run = _Run(context, keys, judge)
    checks: list[Check] = []
    failed = None
    steps: list[tuple[list[str], Callable[[], list[Check]]]] = [
        (["training"], run.training),
        (["intrinsic"], run.intrinsic),
        (run.tasks, run.usefulness),
    ]
    for gate, (topics, step) in enumerate(steps):
        if failed is not None:
            rules = [rule for topic in topics for rule in TABLE[topic] if rule.role != "setting"]
            checks += [judge.skip(rule.name, f"Not run, because Gate {failed} failed.") for rule in rules]
            continue
        with serial_blas():
            found = step()
        checks += found
        broken = any(check.rule.name == "model_runs" and check.status == "fail" for check in found)
        if broken or (stop_early and gate_status(found) == "fail"):
            failed = gate
    result = run.result
    result.params["stop_early"] = stop_early
    result.provenance["thresholds"] = judge.thresholds
    for name, part in result.parts.items():
        result.estimates |= {f"{name}.{score}": estimate for score, estimate in part.estimates.items()}
    undefined = {f"{name}.{score}": note for name, part in result.parts.items() for score, note in part.notes.items()}
    result.notes |= undefined
    return conclude(result, checks, withheld=_SMOKE if context.preset.name == "smoke" else "")


class _Run:
    """The three gates of one call. Each evaluates into `result.parts` and returns its checks."""

    def __init__(self, context: Context, keys: Keys, judge: Judge) -> None:
        self.context, self.keys, self.judge = context, keys, judge
        self.result = Result("gates", dict(vars(keys)))
        # Mistakes in the arguments are reported at once, even if an early gate would stop the run.
        model = context.model or context.inputs.model
        context.reserved = {keys.perturbation_key} if keys.perturbation_key else set()
        self.label_key = context.label_key(keys.label_key, self.result)
        self.batch_key = context.batch_key(keys.batch_key, self.result)
        if self.label_key is not None:
            context.strata.append(read_classes(context, self.label_key, given=keys.label_key is not None))
        if self.batch_key is not None:
            context.strata.append(context.labels(self.batch_key))
            scored_size(min(context.data.n_obs, context.preset.embedding_cells), "all")
        for key in (keys.perturbation_key, keys.groupby):
            if key is not None:
                context.column(key)
        if keys.perturbation_key is None and any(
            given is not None for given in (keys.control, keys.held_out, keys.groupby)
        ):
            raise ValueError("control, held_out and groupby describe a perturbation screen: pass perturbation_key too.")
        if keys.perturbation_key is not None:
            from vae_eval.evaluate.perturbation import held_out_cells

            context.ood = held_out_cells(context, **keys.screen) | context.ood
        split = holdout(context, keys.split_key)
        context.ood = split.ood
        if len(model.modalities) > 1:  # only held-out cells are aligned, if there are any
            scored_size(min(int(split.test.sum()) or context.data.n_obs, context.preset.embedding_cells), "all")
        context.inputs.require_readable(~context.ood)
        wanted = {
            "probe": True,
            "mixing": self.batch_key is not None,
            "perturb_response": keys.perturbation_key is not None,
            "align": len(model.modalities) > 1,
        }
        self.tasks = [name for name, wants in wanted.items() if wants]

    def training(self) -> list[Check]:
        """Gate 0."""
        from vae_eval.evaluate.training import training

        self.result.parts["training"] = found = training(self.context)
        return training_checks.checks(self.judge, found)

    def intrinsic(self) -> list[Check]:
        """Gate 1."""
        from vae_eval.evaluate.intrinsic import intrinsic

        self.context.inputs.expect(self.context.cells)  # to be gathered in the same pass as this gate's samples
        found = intrinsic(self.context, split_key=self.keys.split_key, label_key=self.label_key, n_samples=None)
        self.result.parts["intrinsic"] = found
        return intrinsic_checks.checks(self.judge, found)

    def usefulness(self) -> list[Check]:
        """Gate 2."""
        from vae_eval.evaluate.cluster import cluster
        from vae_eval.evaluate.mixing import capped_mixing
        from vae_eval.evaluate.probe import probe

        context, keys, judge, parts = self.context, self.keys, self.judge, self.result.parts
        probed = probe(context, label_key=self.label_key, ood_key=keys.split_key)  # first, since it needs both PCAs
        if "mixing" in self.tasks:
            parts["mixing"] = capped_mixing(context, batch_key=self.batch_key, label_key=self.label_key)
        parts["probe"] = probed
        parts["cluster"] = cluster(context, label_key=self.label_key, ood_key=keys.split_key)
        mixes_better = mixing_checks.mixes_better_than_pca(judge, parts.get("mixing"))
        checks = probe_checks.checks(judge, parts["probe"], parts["cluster"], mixes_better=mixes_better)
        if checks[0].status == "fail":
            checks += self._conditioning()
        if "mixing" in parts:
            checks += mixing_checks.checks(judge, parts["mixing"])
        if "perturb_response" in self.tasks:
            from vae_eval.evaluate.perturbation import perturb_response

            parts["perturb_response"] = perturb_response(context, **keys.screen, extrapolates=keys.extrapolates)
            checks += perturbation_checks.checks(judge, parts["perturb_response"])
        if "align" in self.tasks:
            from vae_eval.evaluate.alignment import align

            parts["align"] = align(context, label_key=self.label_key, split_key=keys.split_key)
            checks += alignment_checks.checks(judge, parts["align"])
        return checks

    def _conditioning(self) -> list[Check]:
        """Ask whether the probe failed because the model's batch encodes the labels."""
        batch_key = self.context.inputs.model.batch_key
        if batch_key is None or self.label_key is None:
            return []
        labels = self.context.labels(self.label_key, cell_types=True)
        share = Estimate(predictability(labels.codes, self.context.labels(batch_key).codes))
        if self.judge.side("labels_not_removed", share) == "pass":
            return []
        reason = f"The model corrects for obs[{batch_key!r}], which all but names the labels, so it removes them."
        return [self.judge.decide("labels_not_removed", "fail", reason, share, reference=0)]
