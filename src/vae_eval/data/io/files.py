"""Read and write users' files."""

import os
from collections.abc import Sequence
from pathlib import Path

from vae_eval._on_disk import Data
from vae_eval.data.names import listing, lookup

DATA_SUFFIXES = (".h5ad", ".h5mu")
SCVI_FILE = "model.pt"


def read_data(path: Path) -> Data:
    """Read an AnnData from h5ad or zarr, a MuData from h5mu, or one modality of it from `file.h5mu/name`.

    Large matrices stay on disk.
    """
    import anndata

    from vae_eval.data.io.large import open_large

    if path.parent.suffix.lower() == ".h5mu":
        return lookup(read_data(path.parent).mod, path.name, f"the modalities of {str(path.parent)!r}")
    if not path.exists():
        raise ValueError(f"There is no file {str(path)!r}. Check the path.")
    suffix = path.suffix.lower()
    if suffix not in (*DATA_SUFFIXES, ".zarr"):
        raise ValueError(f"{str(path)!r} must end in .h5ad, .h5mu or .zarr. Save the data with adata.write_h5ad().")
    try:
        if (large := open_large(path)) is not None:
            return large
        if suffix == ".h5mu":
            import mudata

            return mudata.read_h5mu(path)
        return anndata.read_zarr(path) if suffix == ".zarr" else anndata.read_h5ad(path)
    except MemoryError:
        raise
    except Exception as error:  # the readers raise many kinds of error
        raise ValueError(f"{str(path)!r} is damaged, or is not a {suffix} file ({error}). Save it again.") from error


def data_beside(model_file: Path) -> list[Path]:
    """List the data files that scvi-tools saved with `<prefix>model.pt`. Any other file has none."""
    if not model_file.name.endswith(SCVI_FILE):
        return []
    prefix = model_file.name.removesuffix(SCVI_FILE)
    return [path for name in ("adata.h5ad", "mdata.h5mu") if (path := model_file.with_name(prefix + name)).exists()]


def write_data(data: Data, path: Path) -> None:
    """Write an AnnData as h5ad, or a MuData as h5mu."""
    import anndata

    from vae_eval.data.io.large import write_in_blocks

    with anndata.settings.override(allow_write_nullable_strings=True):  # as files from pandas 3 hold them
        write_in_blocks(data, path)


def check_destination(path: Path, suffixes: Sequence[str]) -> None:
    """Refuse a path that could not be written, before any work is done."""
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{str(path)!r} must end in one of {listing(suffixes)}.")
    if path.is_dir():
        raise ValueError(f"{str(path)!r} is a folder. Name a file.")
    check_folder(path.parent)


def check_folder(folder: Path) -> None:
    """Refuse a folder that nothing can be written in."""
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"The folder {str(folder)!r} is missing or read-only. Make it, or choose another.")
