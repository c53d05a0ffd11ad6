"""The arguments that several commands share. Each is named like its Python counterpart."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer


def column(text: str) -> Any:
    """Declare an option that names an `obs` column."""
    return typer.Option(help=text, metavar="COLUMN", rich_help_panel="Columns of obs")


def _output_option(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Output", **settings)


Values = Literal["counts", "log", "shifts"]

Data = Annotated[Path, typer.Argument(metavar="DATA", help="An .h5ad, .h5mu or .zarr file. It is only read.")]
_MODEL = typer.Option(metavar="DIR", help="The folder of a saved scvi-tools model or CVAE.")
Model = Annotated[Path, _MODEL]
OptionalModel = Annotated[Path | None, _MODEL]
Trust = Annotated[bool, typer.Option("--trust", help="Load a model file even if that could run code from it.")]
UseRep = Annotated[str | None, typer.Option(metavar="KEY", help="An obsm key, or X, to score in place of a model.")]
Layer = Annotated[str | None, typer.Option(metavar="KEY", help="The layer to read in place of X.")]
Preset = Annotated[
    Literal["smoke", "default", "full"], typer.Option(help="smoke takes few cells and cannot pass; full takes all.")
]
Thresholds = Annotated[
    list[str] | None, typer.Option("--threshold", metavar="NAME=VALUE", help="Change a threshold. Repeatable.")
]
StopEarly = Annotated[bool, typer.Option(help="Whether a failed gate stops the run.")]
Exact = Annotated[bool, typer.Option("--exact", help="Score every cell, and not a sample, even past 250,000.")]
Control = Annotated[str | None, typer.Option(metavar="LABEL", help="The label of the unperturbed cells.")]
HeldOut = Annotated[
    list[str] | None,
    typer.Option(metavar="LABEL", help="A held-out perturbation; with --groupby, PERTURBATION=GROUP. Repeatable."),
]
Sep = Annotated[str | None, typer.Option(metavar="TEXT", help="What joins two targets in a label, if that is unclear.")]
Seed = Annotated[int, typer.Option("--seed", "--rng", min=0, metavar="N", help="The seed of every random draw.")]

LabelKey = Annotated[str | None, column("Cell types. By default the model's, else a column with a usual name.")]
BatchKey = Annotated[str | None, column("Batches. By default the model's, else a column with a usual name.")]
TrustSplit = Annotated[
    bool,
    typer.Option("--trust-split", help="Vouch that no training saw the held-out cells, where that cannot be verified."),
]
SplitKey = Annotated[str | None, column("Marks the cells as train or test.")]
GroupKey = Annotated[str | None, column("Groups, such as donors, that are never split between train and test.")]
OptionalPerturbationKey = Annotated[str | None, column("Perturbations, such as control, A and A+B.")]
TargetKey = Annotated[str | None, column("The target of each guide, where the perturbations are guides.")]
QueryKey = Annotated[str | None, column("Tells the query from the reference. A scArches model needs none.")]
Query = Annotated[list[str] | None, typer.Option(metavar="LABEL", help="The query's value in --query-key. Repeatable.")]
Groupby = Annotated[str | None, column("Cell types within which responses are measured.")]

Outputs = Annotated[
    list[Path] | None,
    _output_option(
        "--output",
        "--out",
        "-o",
        metavar="FILE",
        help="Write a page (.html), JSON (.json), or the data with the result (.h5ad, .h5mu). Repeatable.",
    ),
]
Details = Annotated[bool, _output_option("--details", help="Print every check and note of the verdict.")]
Overwrite = Annotated[bool, _output_option("--overwrite", "--force", help="Replace output files that exist.")]


def tool_arguments(*, seed: int, exact: bool = False, **arguments: Any) -> dict[str, Any]:
    """Turn a command's options into a tool's keyword arguments. Most pass as they are."""
    arguments["rng"] = seed
    if exact:
        arguments["sample_size"] = "all"
    if texts := arguments.get("thresholds"):
        arguments["thresholds"] = _thresholds(texts)
    if (texts := arguments.get("held_out")) and arguments["groupby"]:
        arguments["held_out"] = [tuple(text.split("=", 1)) if "=" in text else text for text in texts]
    if isinstance(keys := arguments.get("use_rep"), list) and len(keys) == 1:
        arguments["use_rep"] = keys[0]
    return arguments


def _thresholds(texts: list[str]) -> dict[str, float]:
    from vae_eval.protocol.judge import Judge

    thresholds = {}
    for text in texts:
        name, _, value = text.partition("=")
        try:
            thresholds[name.strip()] = float(value)
        except ValueError:
            raise ValueError(f"--threshold takes NAME=VALUE, such as generalisation=0.4, not {text!r}.") from None
    Judge(thresholds)  # a wrong name is refused before any model is trained
    return thresholds
