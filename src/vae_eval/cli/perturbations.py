"""The commands that judge and compare predicted responses, with their options."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import vae_eval as ve
from vae_eval.cli import options
from vae_eval.cli.commands import app, evaluate, finish, start

_FILES = "Predicted cells (.h5ad), or a table of perturbations by genes (.csv, .tsv, .xlsx, .parquet)."
_RUNS = "Repeatable; a repeated name marks replicates, such as the seeds of one setting."
_CHALLENGE_KEY = "target"

Folds = Annotated[
    str | None, options.column("The fold in which each condition was held out; for one type at a time, as --groupby.")
]
ReplicateKey = Annotated[str | None, options.column("Donors or batches, which are resampled in place of cells.")]
DataValues = Annotated[
    options.Values, typer.Option(help="What X holds: counts, log-normalised values, or one shift per row.")
]
PredictionValues = Annotated[
    options.Values | None,
    typer.Option(help="What the predictions hold. By default cells are as --values, and a table holds shifts."),
]
TargetSum = Annotated[
    float | None, typer.Option(metavar="TOTAL", help="The total per cell behind predicted log values, if X is counts.")
]
TopGenes = Annotated[int, typer.Option(min=1, metavar="N", help="The number of top genes to compare.")]
Suite = Annotated[Literal["vcc"] | None, typer.Option(help="Add the scores of the Virtual Cell Challenge.")]


@app.command()
def perturb(
    data: options.Data,
    perturbation_key: Annotated[
        str | None, options.column("Perturbations, such as control, A and A+B. With --suite vcc, by default 'target'.")
    ] = None,
    model: options.OptionalModel = None,
    trust: options.Trust = False,
    predictions: Annotated[Path | None, typer.Option(metavar="FILE", help=_FILES)] = None,
    control: options.Control = None,
    held_out: options.HeldOut = None,
    groupby: options.Groupby = None,
    folds: Folds = None,
    target_key: options.TargetKey = None,
    split_key: options.SplitKey = None,
    replicate_key: ReplicateKey = None,
    values: DataValues = "counts",
    prediction_values: PredictionValues = None,
    target_sum: TargetSum = None,
    layer: options.Layer = None,
    sep: options.Sep = None,
    n_top: TopGenes = 20,
    suite: Suite = None,
    thresholds: options.Thresholds = None,
    seed: options.Seed = 0,
    outputs: options.Outputs = None,
    overwrite: options.Overwrite = False,
    details: options.Details = False,
) -> None:
    """Judge predicted responses to held-out perturbations, against simple baselines."""
    if perturbation_key is None and suite is None:
        raise ValueError("Name the column of perturbations with perturbation_key.")
    perturbation_key = perturbation_key or _CHALLENGE_KEY
    evaluate("perturb_response", **locals())


@app.command()
def compare(
    data: options.Data,
    models: Annotated[
        list[str] | None, typer.Option("--model", metavar="NAME=DIR", help=f"A saved model. {_RUNS}")
    ] = None,
    predictions: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=FILE", help=f"{_FILES} {_RUNS}"),
    ] = None,
    use_rep: Annotated[
        list[str] | None, typer.Option(metavar="NAME=KEY", help=f"An obsm key, or a stored result. {_RUNS}")
    ] = None,
    trust: options.Trust = False,
    label_key: options.LabelKey = None,
    batch_key: options.BatchKey = None,
    split_key: options.SplitKey = None,
    trust_split: options.TrustSplit = False,
    group_key: options.GroupKey = None,
    perturbation_key: options.OptionalPerturbationKey = None,
    control: options.Control = None,
    held_out: options.HeldOut = None,
    groupby: options.Groupby = None,
    folds: Folds = None,
    target_key: options.TargetKey = None,
    replicate_key: ReplicateKey = None,
    values: DataValues = "counts",
    prediction_values: PredictionValues = None,
    target_sum: TargetSum = None,
    layer: options.Layer = None,
    sep: options.Sep = None,
    n_top: TopGenes = 20,
    suite: Annotated[
        Literal["scib", "vcc"] | None,
        typer.Option(
            help="Add the scIB scores with PCA as a row or, in a screen, those of the Virtual Cell Challenge."
        ),
    ] = None,
    unintegrated_rep: Annotated[
        str | None, typer.Option(metavar="KEY", help="With --suite scib, an obsm key to take the place of that PCA.")
    ] = None,
    seed: options.Seed = 0,
    outputs: options.Outputs = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Say which of several models, embeddings or predictions to use."""
    arguments = options.tool_arguments(**{name: value for name, value in locals().items() if name not in _NOT_PASSED})
    folders, files, keys = ([_named(text) for text in texts or ()] for texts in (models, predictions, use_rep))
    if not folders + files + keys:
        raise ValueError("Name what to compare with --model, --predictions or --use-rep, each as NAME=VALUE.")
    job = start(data, outputs, overwrite, *(Path(path) for _, path in folders + files))
    candidates: dict[str, list[object]] = {}
    for name, entry in [
        *((name, ve.models.load(Path(path), job.data, trust=trust)) for name, path in folders),
        *((name, Path(path)) for name, path in files),
        *keys,
    ]:
        candidates.setdefault(name, []).append(entry)
    finish(job, ve.tl.compare(job.data, candidates, **arguments))


_NOT_PASSED = ("data", "models", "predictions", "use_rep", "trust", "outputs", "overwrite")


def _named(text: str) -> tuple[str, str]:
    """Split NAME=VALUE. A value alone, or a path that exists, is its own name."""
    name, equals, value = text.partition("=")
    return (name, value) if equals and not Path(text).exists() else (text, text)
