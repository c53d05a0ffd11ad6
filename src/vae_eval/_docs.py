"""Share parts of docstrings between functions."""

import inspect
from collections.abc import Callable


def doc_params[F: Callable](**parts: str) -> Callable[[F], F]:
    """Replace each `{name}` in a function's docstring with that part. Write other braces twice."""

    def decorate(function: F) -> F:
        if function.__doc__:  # None under `python -OO`
            unindented = {name: inspect.cleandoc("\n" + part.rstrip()) for name, part in parts.items()}
            function.__doc__ = inspect.cleandoc(function.__doc__).format_map(unindented)
        return function

    return decorate


shared_params = doc_params(
    model="""model
    A trained scvi-tools model, a :class:`vae_eval.models.CVAE`, or one from :func:`vae_eval.models.wrap`.""",
    use_rep="""use_rep
    An `obsm` key, or `"X"`, to score in place of a model. Use the full latent, not a UMAP of it.""",
    layer="""layer
    The layer with the counts, or their logs, from which PCA is computed. By default the model's input, or else `X`.""",
    label_key="""label_key
    The `obs` column of cell types. By default the model's, else one with a usual name such as `cell_type`.""",
    batch_key="""batch_key
    The `obs` column of batches. By default the model's, else one with a usual name such as `batch`.""",
    trust_split="""trust_split
    Vouch that no training saw the held-out cells, where that cannot be verified. Unverified cells earn no pass.""",
    split_key="""split_key
    The `obs` column that marks `train` and `test` cells. By default the model's record of its training decides.
    Cells that the model was trained on never count as held out.""",
    key_added="""key_added
    Where to store the result in `uns["vae_eval"]`, in place of the tool's name.""",
    rng="""rng
    A seed or a NumPy generator.""",
    stored="""adata
    The AnnData or MuData that the tool was run on.
key
    The stored result to draw. By default the latest that has what the plot needs.""",
)
