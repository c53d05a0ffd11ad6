"""The files of one command: checked first, then read, and written at the end."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from anndata import AnnData

import vae_eval as ve
from vae_eval.cli import exits
from vae_eval.data.io import files
from vae_eval.data.io.drafts import replacing
from vae_eval.data.names import obs_column
from vae_eval.data.storage.subset import Subset, rebuilt
from vae_eval.report.writing import SUFFIXES


class Job:
    """A command's data and outputs. Outputs that must not or cannot be written are refused at once."""

    def __init__(
        self,
        data: Path,
        outputs: Sequence[Path] | None,
        overwrite: bool,
        *,
        reads: Iterable[Path | None],
        model_folder: Path | None,
    ) -> None:
        self._outputs = list(dict.fromkeys(outputs or ()))
        self._model_folder = model_folder
        self._destinations = list(filter(None, (*self._outputs, model_folder)))
        self._overwrite = overwrite
        sources = [source for path in (data, *reads) if path is not None for source in _sources(path)]
        for path in self._outputs:
            files.check_destination(path, (*SUFFIXES, ".h5mu" if data.suffix.lower() == ".h5mu" else ".h5ad"))
        if model_folder is not None:
            files.check_folder(model_folder if model_folder.exists() else model_folder.parent)
        for path in self._destinations:
            _refuse_overlap(sources, path)
        self._refuse_existing()
        self.data = files.read_data(data)

    def require_columns(self, *keys: str | None) -> None:
        """Refuse a mistyped column before any long step."""
        for key in filter(None, keys):
            obs_column(self.data, key)

    def with_genes(self, genes: Iterable[str]) -> AnnData:
        """Subset the genes lazily. A subset made by anndata would load all of `raw`."""
        columns = np.flatnonzero(self.data.var_names.isin(genes))
        return rebuilt(self.data, None, columns, lambda matrix: Subset(matrix, None, columns), {})

    def write(self, key: str, model: ve.models.CVAE | None = None) -> None:
        """Write every output to a temporary file, and rename them only when all are complete."""
        self._refuse_existing()  # another job may have taken a name during the run
        with contextlib.ExitStack() as stack:
            if model is not None and self._model_folder is not None:
                model.save(stack.enter_context(replacing(self._model_folder)))
            for path in self._outputs:
                draft = stack.enter_context(replacing(path))
                if path.suffix.lower() in files.DATA_SUFFIXES:
                    files.write_data(self.data, draft)
                else:
                    ve.report(self.data, draft, key=key)
        for path in self._destinations:
            exits.show(f"Wrote {path}", err=True)

    def _refuse_existing(self) -> None:
        for path in self._destinations:
            # Snakemake, for one, makes an output's folder before it runs the command.
            if not self._overwrite and (any(path.iterdir()) if path.is_dir() else path.exists()):
                raise ValueError(f"{str(path)!r} exists. Pass --overwrite to replace it, or choose another name.")


def _sources(path: Path) -> list[Path]:
    """List what may be read under this name: a modality's h5mu file, and the data saved beside a model file."""
    path = path.parent if path.parent.is_file() else path.expanduser()
    return [source for source in (path, *files.data_beside(path)) if source.exists()]


def _refuse_overlap(sources: Sequence[Path], path: Path) -> None:
    """Refuse to write to an input or into an input's folder, under whatever name."""
    places = [place for place in (path.resolve(), *path.resolve().parents) if place.exists()]
    for source in sources:
        if any(map(source.samefile, places)):
            raise ValueError(f"Writing {str(path)!r} would change the input {str(source)!r}. Choose another place.")
