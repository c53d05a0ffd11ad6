"""The command that judges a query on its reference."""

from vae_eval.cli import options
from vae_eval.cli.commands import app, evaluate


@app.command()
def mapping(
    data: options.Data,
    model: options.OptionalModel = None,
    trust: options.Trust = False,
    use_rep: options.UseRep = None,
    layer: options.Layer = None,
    query_key: options.QueryKey = None,
    query: options.Query = None,
    label_key: options.LabelKey = None,
    batch_key: options.BatchKey = None,
    thresholds: options.Thresholds = None,
    seed: options.Seed = 0,
    details: options.Details = False,
    outputs: options.Outputs = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Judge a query on its reference: mark novel cells, and transfer labels. DATA holds the cells of both."""
    evaluate("mapping", **locals())
