"""The files of one command: checked first, then read, and written at the end."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import vae_eval as ve
from vae_eval.cli import exits
from vae_eval.data.io import files
from vae_eval.data.names import obs_column
from vae_eval.report.writing import SUFFIXES


class Job:
    """A command's data and outputs. Making one refuses any output that must not or could not be written."""

    def __init__(
        self,
        data: Path,
        outputs: Sequence[Path] | None,
        overwrite: bool,
        *,
        reads: Iterable[Path | None],
        model_folder: Path | None,
    ) -> None:
        self._outputs, self._model_folder = list(dict.fromkeys(outputs or ())), model_folder
        self._destinations, self._overwrite = list(filter(None, (*self._outputs, model_folder))), overwrite
        sources = [source for path in (data, *reads) if path is not None for source in _sources(path)]
        for path in self._outputs:
            files.check_destination(path, (*SUFFIXES, ".h5mu" if data.suffix.lower() == ".h5mu" else ".h5ad"))
        if model_folder is not None:
            files.check_folder(model_folder if model_folder.exists() else model_folder.parent)
        for path in self._destinations:
            _protect(sources, path)
        self._refuse_existing()
        self.data = files.read_data(data)

    def require_columns(self, *keys: str | None) -> None:
        """Refuse a mistyped column before any long step."""
        for key in filter(None, keys):
            obs_column(self.data, key)

    def with_genes(self, genes: Iterable[str]) -> Any:
        """Refer to these genes of the data. A subset made by anndata would load all of `raw`."""
        from vae_eval.data.storage.subset import Subset, rebuilt

        columns = np.flatnonzero(self.data.var_names.isin(genes))
        return rebuilt(self.data, None, columns, lambda matrix: Subset(matrix, None, columns), {})

    def model(self, folder: Path | None, trust: bool) -> Any:
        """Load the model, if one was named."""
        return None if folder is None else ve.models.load(folder, self.data, trust=trust)

    @staticmethod
    def predictions(path: Path | None) -> Any:
        """Read predicted cells, or a table of predicted shifts, if a file was named."""
        if path is None:
            return None
        return files.read_numbers(path) if path.suffix.lower() in files.TABLE_SUFFIXES else files.read_data(path)

    def write(self, key: str, model: Any = None) -> None:
        """Draft every output, and put them in place only when all are complete."""
        self._refuse_existing()  # another job may have taken a name during the run
        with contextlib.ExitStack() as stack:
            if self._model_folder is not None:
                model.save(stack.enter_context(files.replacing(self._model_folder)))
            for path in self._outputs:
                draft = stack.enter_context(files.replacing(path))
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


def _protect(sources: Sequence[Path], path: Path) -> None:
    """Refuse to write to an input or into an input's folder, under whatever name."""
    places = [place for place in (path.resolve(), *path.resolve().parents) if place.exists()]
    for source in sources:
        if any(map(source.samefile, places)):
            raise ValueError(f"Writing {str(path)!r} would change the input {str(source)!r}. Choose another place.")
