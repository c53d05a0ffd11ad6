"""Run the protocol, gate by gate."""

from dataclasses import fields
from functools import partial

from vae_eval.evaluate.intrinsic.run import describe_run
from vae_eval.evaluate.labels.cells import check_classes
from vae_eval.evaluate.mapping.cells import in_query
from vae_eval.evaluate.setup.conditions import ScreenKeys
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.tasks import TASKS
from vae_eval.metrics.stats.sampling import scored_size
from vae_eval.protocol.judge import Check, Judge
from vae_eval.protocol.mapping import of_query_model
from vae_eval.protocol.rules import GATES, TABLE
from vae_eval.protocol.verdict import conclude, gate_status
from vae_eval.results import Result, Verdict

_SMOKE = "The smoke preset uses too few cells to vouch for a model. Run again with preset='default'."


def gates(setup: Setup, judge: Judge, *, stop_early: bool) -> Verdict:
    """Evaluate and judge each gate in turn. The verdict owns the results as its parts."""
    _refuse_early(setup)
    keys: dict[str, object] = {"label_key": setup.label_key, "batch_key": setup.batch_key, "split_key": setup.split_key}
    keys |= {"trust_split": setup.trust_split}
    screen = {key.name: getattr(setup.screen or ScreenKeys, key.name, None) for key in fields(ScreenKeys)}
    result = Result("gates", {**keys, **screen, "stop_early": stop_early}, provenance={"thresholds": judge.thresholds})
    parts = result.parts
    checks: list[Check] = []
    failed, broken = None, False
    for gate in GATES:
        tasks = [task for task in TASKS if TABLE[task.name][0].gate == gate and task.applies(setup)]
        if failed is not None:
            dropped = [task for task in tasks if broken or not task.explains_failure]
            rules = [rule for task in dropped for rule in TABLE[task.name] if rule.role != "setting"]
            checks += [judge.skip(rule.name, f"Not run, because Gate {failed} failed.") for rule in rules]
            if not (tasks := [task for task in tasks if task not in dropped]):
                continue
        if gate == 1:  # so that one pass over data on disk gathers them with this gate's samples
            setup.inputs.prefetch(setup.cells, *(rows for task in TASKS for rows in task.samples(setup, setup.claimed)))
        evaluated = setup.inputs.side_by_side(*(partial(task.evaluate, setup) for task in tasks))
        parts |= {task.name: part for task, part in zip(tasks, evaluated, strict=True)}
        judged = [
            check
            for task in tasks
            for check in task.checks(judge, parts[task.name], **{name: parts.get(name) for name in task.reads})
        ]
        if setup.inputs.model.query_batches is not None:
            judged = of_query_model(judge, judged)
        checks += judged
        broken = any(check.rule.name == "model_runs" and check.status == "fail" for check in judged)
        # A failure that concerns one use leaves the others to be judged.
        if broken or (stop_early and gate_status([check for check in judged if check.rule.use is None]) == "fail"):
            failed = gate

    for name, part in parts.items():
        result.estimates |= {f"{name}.{score}": estimate for score, estimate in part.estimates.items()}
        result.notes |= {f"{name}.{key}": note for key, note in part.notes.items()}
    # A query's settings are those of its reference, so no advice follows from them.
    run = describe_run(setup, parts) if setup.inputs.model.query_batches is None else None
    return conclude(result, checks, withheld=_SMOKE if setup.preset.name == "smoke" else "", run=run)


def _refuse_early(setup: Setup) -> None:
    """Report mistakes in the arguments at once, even if an early gate would stop the run."""
    model, cap = setup.model or setup.inputs.model, setup.preset.embedding_cells
    check_classes(setup)
    if setup.query is not None:
        in_query(setup)
    if setup.batch_key is not None:
        scored_size(min(setup.data.n_obs, cap), "all")
    if len(model.modalities) > 1:  # only held-out cells are aligned, if there are any
        scored_size(min(int(setup.claimed.test.sum()) or setup.data.n_obs, cap), "all")
    readable = ~setup.ood  # first, since it refuses a faulty screen before the counts are read
    setup.inputs.require_readable(readable)
