"""The measurements as Markdown, with each target marked met or MISSED.

`measured[job][case.name]` holds `first`, `warm`, `busy` and `megabytes`, and with a peer `peer` and `disagree`.
"""

import itertools

from benchmarks.sweep.cases import VARIED
from benchmarks.sweep.jobs import JOBS
from benchmarks.sweep.peers import PEERS

_ALL_PAIRS = ("tl.mixing", "tl.scib", "tl.align")
_MOST_GROWTH, _MOST_IMPORT, _MOST_FIRST_SECONDS = 12, 0.2, 1
_CAPTIONS = (
    r"Seconds of a warm call, and the memory that a first call adds. A \* marks a long first call, not repeated. "
    "The cores that are busy on average are those of the largest size.",
    "Seconds with one thing varied, at its low and high end. Calls that stay under a second are left out.",
    "How many times as fast as the peer. Bold is below the target; (!) marks scores that disagree.",
    "Growth, import and first calls.",
)


def markdown(measured, imports):
    """Return all the tables."""
    measured = {name: measured[name] for name in JOBS if name in measured}
    sizes = sorted({case for rows in measured.values() for case in rows if case.isdigit()}, key=int)
    tables = _by_size(measured, sizes), _by_variation(measured), _by_peer(measured, sizes)
    sections = zip(_CAPTIONS, (*tables, _targets(measured, sizes, imports)), strict=True)
    return "\n\n".join(f"{caption}\n\n{_table(*table)}" for caption, table in sections if len(table) > 1)


def _table(header, *rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _number(value):
    if value < 0.01:
        return "<0.01"
    return f"{value:.0f}" if value >= 10 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def _seconds(row):
    return row["first"] if row["warm"] is None else row["warm"]


def _time(row):
    return _number(_seconds(row)) + r"\*" * (row["warm"] is None)


def _title(case):
    field, _, value = case.rpartition("=")
    return f"{int(value):,} {field or 'cells'}"


def _ends(rows, text):
    """Give a cell for each varied field: its two ends, with a dash for one that was not measured."""
    pairs = [[rows.get(f"{field}={value}") for value in values] for field, values in VARIED.items()]
    return [" / ".join(text(row) if row else "–" for row in pair) if any(pair) else "" for pair in pairs]


def _end_titles():
    return [f"{low:,} / {high:,} {field}" for field, (low, high) in VARIED.items()]


def _delays(rows):
    return {case: row["first"] - row["warm"] for case, row in rows.items() if row["warm"] is not None}


def _by_size(measured, sizes):
    lines = [["Call", *map(_title, sizes), "Cores busy", "More memory in a variation", "First call adds"]]
    for name, rows in measured.items():
        cells = [f"{_time(rows[size])} ({rows[size]['megabytes']:,.0f} MB)" if size in rows else "" for size in sizes]
        most, delays = max(rows, key=lambda case: rows[case]["megabytes"]), _delays(rows).values()
        memory = f"{rows[most]['megabytes']:,.0f} MB at {_title(most)}" if most not in sizes else ""
        busy = [f"{rows[size]['busy']:.1f}" for size in sizes[-1:] if size in rows]
        lines.append([f"`{name}`", *cells, "".join(busy), memory, f"≤ {max(0, *delays):.1f}" if delays else ""])
    return lines


def _by_variation(measured):
    slow = {name: rows for name, rows in measured.items() if max(map(_seconds, rows.values())) >= 1}
    lines = [[f"`{name}`", *_ends(rows, _time)] for name, rows in slow.items()]
    return [["Call", *_end_titles()], *(line for line in lines if any(line[1:]))]


def _by_peer(measured, sizes):
    lines = [["Call", "Peer", *map(_title, sizes), *_end_titles(), "Target"]]
    for name, peer in PEERS.items():
        if rows := {case: row for case, row in measured.get(name, {}).items() if "peer" in row}:

            def ratio(row, target=peer.target or 0):
                value = row["peer"] / _seconds(row)
                return (_number(value) if value >= target else f"**{_number(value)}**") + " (!)" * bool(row["disagree"])

            cells = [ratio(rows[size]) if size in rows else "" for size in sizes] + _ends(rows, ratio)
            lowest = min(row["peer"] / _seconds(row) for row in rows.values())
            target = f"{peer.target}, {_mark(lowest >= peer.target)}" if peer.target else "none"
            lines.append([f"`{name}`", peer.name, *cells, target])
    return lines


def _mark(met):
    return "met" if met else "MISSED"


def _targets(measured, sizes, imports):
    lines = [["What", "Measured", "At most", ""]]
    steps = [(small, large) for small, large in itertools.pairwise(sizes) if int(large) == 10 * int(small)]
    for name, rows in measured.items():
        if not name.startswith("tl.") or name in _ALL_PAIRS:
            continue
        if growth := [_seconds(rows[b]) / _seconds(rows[a]) for a, b in steps if a in rows and b in rows]:
            found = ", then ".join(f"{factor:.1f}×" for factor in growth)
            lines.append(
                [f"`{name}`, ten times the cells", found, f"{_MOST_GROWTH}×", _mark(max(growth) <= _MOST_GROWTH)]
            )
    if imports:
        share = imports["vae_eval"] / imports["anndata"]
        found = f"{share:.1%} of {imports['anndata']:.2f} s"
        lines.append(["`import vae_eval` after anndata", found, f"{_MOST_IMPORT:.0%}", _mark(share <= _MOST_IMPORT)])
    if delays := [(delay, name, case) for name, rows in measured.items() for case, delay in _delays(rows).items()]:
        (worst, name, case), late = max(delays), sum(delay > _MOST_FIRST_SECONDS for delay, *_ in delays)
        found = f"{worst:.2f} s (`{name}`, {_title(case)})" + f"; over in {late} of {len(delays)}" * bool(late)
        lines.append(["First call less warm call, at worst", found, f"{_MOST_FIRST_SECONDS} s", _mark(not late)])
    return lines
