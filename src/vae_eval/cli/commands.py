"""The commands. Each reads its files, calls the Python interface, prints the result and exits by its status."""

import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn

import typer

import vae_eval as ve
from vae_eval.cli import exits, options

if TYPE_CHECKING:
    from vae_eval.cli.job import Job
    from vae_eval.models import CVAE
    from vae_eval.results import Result

app = typer.Typer(no_args_is_help=True, add_completion=False)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit."""
    # A terminal that cannot encode a label must not change the exit code.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    ve.settings.progress = sys.stderr.isatty()
    with exits.explained(), exits.quiet():
        typer.main.get_command(app).main(arguments, "vae-eval")


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"vae-eval {ve.__version__}")
        raise typer.Exit


@app.callback(help=ve.__doc__, epilog=exits.SUMMARY)
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Declare the options that come before a command."""


def start(
    data: Path, outputs: list[Path] | None, overwrite: bool, *reads: Path | None, model_folder: Path | None = None
) -> Job:
    """Check a command's outputs, and read its data."""
    from vae_eval.cli.job import Job  # imports pandas, which --help does without

    return Job(data, outputs, overwrite, reads=reads, model_folder=model_folder)


def evaluate(
    tool: str,
    *,
    data: Path,
    model: Path | None,
    trust: bool,
    outputs: list[Path] | None,
    overwrite: bool,
    details: bool = False,
    **given: Any,
) -> NoReturn:
    """Run a function of `ve.tl`. A command's other options are its keyword arguments."""
    arguments = options.tool_arguments(**given)
    job = start(data, outputs, overwrite, model, predictions := arguments.get("predictions"))
    loaded = None if model is None else ve.models.load(model, job.data, trust=trust)
    if predictions is not None:
        from vae_eval.data.io.tables import read_predictions

        labels = [arguments[key] for key in ("perturbation_key", "groupby", "folds")]
        arguments["predictions"] = read_predictions(predictions, labels)
    finish(job, getattr(ve.tl, tool)(job.data, loaded, **arguments), details=details)


def finish(job: Job, result: Result, model: CVAE | None = None, *, details: bool = False) -> NoReturn:
    """Print the result, write the outputs, and exit by the status."""
    _show(result, details)
    job.write(result.tool, model)
    raise typer.Exit(exits.BY_STATUS[getattr(result, "status", "pass")])


def _show(result: Any, details: bool) -> None:
    exits.show(repr(result.details() if details and hasattr(result, "details") else result))


@app.command()
def demo() -> None:
    """Train a sound and a collapsed scVI model on 700 real cells, and print both verdicts."""
    from vae_eval.cli.demo import verdicts

    typer.echo("Training two scVI models on 700 real blood cells. This takes under a minute.", err=True)
    for description, verdict in verdicts():
        exits.show(f"\n{description}\n{'=' * len(description)}\n\n{verdict!r}")


@app.command()
def gates(
    data: options.Data,
    model: options.Model,
    trust: options.Trust = False,
    label_key: options.LabelKey = None,
    batch_key: options.BatchKey = None,
    split_key: options.SplitKey = None,
    trust_split: options.TrustSplit = False,
    perturbation_key: options.OptionalPerturbationKey = None,
    groupby: options.Groupby = None,
    control: options.Control = None,
    held_out: options.HeldOut = None,
    target_key: options.TargetKey = None,
    sep: options.Sep = None,
    query_key: options.QueryKey = None,
    query: options.Query = None,
    preset: options.Preset = "default",
    thresholds: options.Thresholds = None,
    stop_early: options.StopEarly = True,
    seed: options.Seed = 0,
    outputs: options.Outputs = None,
    overwrite: options.Overwrite = False,
    details: options.Details = False,
) -> None:
    """Judge a saved model: what passed, what failed, why, and what to do."""
    evaluate("gates", **locals())


@app.command()
def run(
    data: options.Data,
    preset: options.Preset = "default",
    layer: options.Layer = None,
    label_key: options.LabelKey = None,
    batch_key: Annotated[str | None, options.column("Batches, which the model is given. By default none.")] = None,
    split_key: Annotated[str | None, options.column("An existing split. By default 'split', or a new one.")] = None,
    perturbation_key: options.OptionalPerturbationKey = None,
    groupby: options.Groupby = None,
    control: options.Control = None,
    held_out: options.HeldOut = None,
    target_key: options.TargetKey = None,
    sep: options.Sep = None,
    scheme: Annotated[
        Literal["singles", "doubles"], typer.Option(help="Which perturbations a new split holds out.")
    ] = "singles",
    epochs: Annotated[int, typer.Option(min=1, metavar="N", help="The length of training.")] = 25,
    save_model: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep the model in this folder.")] = None,
    thresholds: options.Thresholds = None,
    stop_early: options.StopEarly = True,
    seed: options.Seed = 0,
    outputs: options.Outputs = None,
    overwrite: options.Overwrite = False,
    details: options.Details = False,
) -> None:
    """Split the cells, train the reference CVAE on their most variable genes, and judge it."""
    arguments = options.tool_arguments(seed=seed, thresholds=thresholds, held_out=held_out, groupby=groupby)
    if perturbation_key is None and (control or held_out or groupby or target_key or sep or scheme != "singles"):
        raise ValueError("Only a screen has a control, held-out labels, groups or a scheme: pass perturbation_key too.")
    job = start(data, outputs, overwrite, model_folder=save_model)
    if mods := getattr(job.data, "mod", None):
        raise TypeError(f"The CVAE trains on one modality. Name it after the file, as in {data / next(iter(mods))}")
    job.require_columns(label_key, batch_key, split_key, perturbation_key, groupby, target_key)
    # The CVAE is conditioned on the targets, and not on their guides.
    screen: dict[str, Any] = {"perturbation_key": target_key or perturbation_key, "control": control, "sep": sep}
    arguments["target_key"] = target_key
    if split_key is None and "split" not in job.data.obs:
        if perturbation_key is None:
            ve.pp.split(job.data, stratify=label_key, rng=seed)
        else:
            kind: Any = "cell_type" if groupby else scheme
            ve.pp.hold_out_perturbations(
                job.data,
                **screen,
                scheme=kind,
                groupby=groupby,
                held_out=arguments["held_out"],
                target_key=target_key,
                rng=seed,
            )
    genes = ve.pp.variable_genes(job.data, **screen, layer=layer, split_key=split_key)
    keys: dict[str, Any] = {**screen, "batch_key": batch_key, "split_key": split_key}
    model = ve.models.CVAE.train(job.with_genes(genes), **keys, layer=layer, epochs=epochs, rng=seed)
    verdict = ve.tl.gates(
        job.data, model, **keys, **arguments, label_key=label_key, preset=preset, stop_early=stop_early
    )
    finish(job, verdict, model, details=details)


@app.command()
def probe(
    data: options.Data,
    model: options.OptionalModel = None,
    trust: options.Trust = False,
    use_rep: options.UseRep = None,
    layer: options.Layer = None,
    label_key: options.LabelKey = None,
    split_key: options.SplitKey = None,
    trust_split: options.TrustSplit = False,
    group_key: options.GroupKey = None,
    seed: options.Seed = 0,
    outputs: options.Outputs = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Measure how well cell types are predicted from a latent or an embedding, compared with PCA."""
    evaluate("probe", **locals())


@app.command()
def scib(
    data: options.Data,
    model: options.OptionalModel = None,
    trust: options.Trust = False,
    use_rep: options.UseRep = None,
    layer: options.Layer = None,
    unintegrated_rep: Annotated[
        str | None, typer.Option(metavar="KEY", help="An obsm key with the cells before integration. By default PCA.")
    ] = None,
    label_key: options.LabelKey = None,
    batch_key: options.BatchKey = None,
    exact: options.Exact = False,
    seed: options.Seed = 0,
    outputs: options.Outputs = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Compute the scIB metrics of batch integration for a latent or an embedding."""
    evaluate("scib", **locals())


@app.command()
def align(
    data: options.Data,
    model: options.OptionalModel = None,
    trust: options.Trust = False,
    use_rep: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="A key in each modality's obsm. For an .h5ad file, give it twice."),
    ] = None,
    modalities: Annotated[
        list[str] | None, typer.Option("--modality", metavar="NAME", help="One to compare; by default all. Repeatable.")
    ] = None,
    label_key: options.LabelKey = None,
    batch_key: options.BatchKey = None,
    split_key: options.SplitKey = None,
    trust_split: options.TrustSplit = False,
    exact: options.Exact = False,
    seed: options.Seed = 0,
    outputs: options.Outputs = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Measure how close each cell lies to its match in the other modality."""
    evaluate("align", **locals())


@app.command()
def report(
    data: options.Data,
    key: Annotated[str | None, typer.Option(help="The stored result. By default the latest verdict.")] = None,
    outputs: options.Outputs = None,
    overwrite: options.Overwrite = False,
    details: options.Details = False,
) -> None:
    """Print a result that is stored in the data, or write it as a page or as JSON."""
    from vae_eval.report.writing import default_key

    job = start(data, outputs, overwrite)
    key = default_key(job.data) if key is None else key
    _show(ve.get.result(job.data, key), details)
    job.write(key)
