"""The sizes and shapes of data that the sweep covers."""

from typing import NamedTuple

SIZES = (2_000, 20_000, 200_000)
VARIED = {
    "genes": (500, 30_000),
    "dims": (10, 100),
    "types": (5, 200),
    "batches": (2, 200),
    "perturbations": (10, 5_000),
}


class Case(NamedTuple):
    """One shape of data. The defaults are the base case."""

    cells: int = SIZES[1]
    genes: int = 2_000
    dims: int = 30
    types: int = 20
    batches: int = 8
    perturbations: int = 100

    @property
    def varied(self):
        """The field in which this differs from the base case of its size, or "base"."""
        return next((name for name in VARIED if getattr(self, name) != self._field_defaults[name]), "base")

    @property
    def name(self):
        """What sets it apart, as `20000` or `genes=500`."""
        return str(self.cells) if self.varied == "base" else f"{self.varied}={getattr(self, self.varied)}"


def grid(sizes=SIZES):
    """List the base case at each size, then each variation. 5,000 perturbations need the largest size."""
    variations = [Case(**{name: value}) for name, values in VARIED.items() for value in values]
    variations = [case._replace(cells=SIZES[2]) if case.perturbations > 1000 else case for case in variations]
    return [*map(Case, sizes), *(case for case in variations if case.cells in sizes)]
