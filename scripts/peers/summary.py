"""Prints the results of a run as Markdown, and saves them with a plot.

usage: summary.py FOLDER
"""

import sys
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean

import plot
import ratios
from ratios import Ratio
from results import BARRIER, OURS, PEERS, SUM, Line, Results, size_name

MISSING = "none"
ROOMY = "twice the MPS percentage and the same number of blocks"
# The mark on a figure, and its meaning, by the way in which the ranks shared the GPU.
SHARINGS = {
    "roomy": ("(a)", ROOMY),
    "roomy_no_pdl": ("(b)", f"{ROOMY}, without PDL"),
    "roomy_half": ("(c)", "twice the MPS percentage and half the blocks, without PDL"),
}


def table(labels: list[str], columns: list[str], rows: Iterable[list[str]]) -> list[str]:
    def text(cells: list[str]) -> str:
        return "| " + " | ".join(cells) + " |"

    rule = "|---" * len(labels) + "|---:" * len(columns) + "|"
    return [text(labels + columns), rule, *map(text, rows)]


def library_of(line: Line) -> str:
    name = " ".join([line.library, *sorted(line.versions)])
    return f"**{name}**" if line.method == OURS else name


def time_row(line: Line, sizes: list[int]) -> list[str]:
    def cell(size: int) -> str:
        if (figure := line.figures.get(size)) is None:
            return MISSING
        mark = f" {SHARINGS[figure.sharing][0]}" if figure.sharing in SHARINGS else ""
        return f"{figure.time_us:,.2f}{mark}"

    cells = [cell(line.call.bytes_at(size)) for size in sizes]
    return [line.call.title, library_of(line), line.buffers, *cells]


def times(results: Results) -> list[str]:
    lines = [line for line in results.lines if line.call != BARRIER]
    if not lines:
        return []
    rows = (time_row(line, results.sizes) for line in lines)
    text = ["", *table(["Call", "Library", "Buffers"], [*map(size_name, results.sizes)], rows)]
    used = {figure.sharing for line in lines for figure in line.figures.values()}
    notes = [f"{mark} With {what}." for way, (mark, what) in SHARINGS.items() if way in used]
    if notes:
        notes.insert(0, "With an even share of the GPU, the marked calls may hang.")
    for call in results.calls:
        if call != SUM and not ratios.peers_in(results, call):
            notes.append(f"No peer was timed on {call.title}.")
    return text + (["", *notes] if notes else [])


def barrier(results: Results) -> list[str]:
    lines = [line for line in results.lines_of(BARRIER) if line.figures]
    if not lines:
        return []
    text = ", ".join(f"{library_of(line)} {line.figures[0].time_us:.2f}" for line in lines)
    rivals = [line.figures[0].time_us for line in lines if line.method in PEERS]
    if lines[0].method == OURS and rivals:
        text += f", a speed-up of {min(rivals) / lines[0].figures[0].time_us:.2f}"
    return ["", f"Barrier: {text}."]


def ratio_row(ratio: Ratio) -> list[str]:
    values = ratio.values()
    numbers = [*(values.get(ratio.call.bytes_at(size)) for size in ratio.sizes), ratio.mean()]
    cells = [MISSING if number is None else f"{number:.2f}" for number in numbers]
    return [ratio.title, *cells, "; ".join(ratio.lacks())]


def comparisons(results: Results) -> list[str]:
    fused = list(ratios.fused_speedups(results))
    every = [*ratios.plain_speedups(results), *ratios.buffer_costs(results), *fused]
    if not every:
        return []
    columns = [*map(size_name, results.sizes), "Geometric mean", "The mean lacks"]
    text = ["", *table(["symheap"], columns, map(ratio_row, every))]
    if points := [value for ratio in fused for value in ratio.values().values()]:
        asked, mean = sum(len(ratio.timed) for ratio in fused), geometric_mean(points)
        text += ["", f"Geometric mean of {len(points)} of the {asked} fused points: {mean:.2f}."]
    return text


def markdown(results: Results) -> str:
    text = [
        f"{results.hardware} under MPS, so these are not NVLink figures. Times are microseconds a",
        "call, in bf16, each peer in its fastest setting. A speed-up is over the fastest at that",
        "size. A fused call's size is rounded down to whole rows, but to at least one.",
        *times(results),
        *barrier(results),
        *comparisons(results),
    ]
    if results.troubles:
        text += ["", "What went wrong:", "", *(f"- {trouble}" for trouble in results.troubles)]
    return "\n".join([*text, ""])


def main(folder: Path) -> None:
    results = Results.load(folder / "jobs")
    text = markdown(results)
    print(text, end="")
    (folder / "summary.md").write_text(text)
    (folder / "summary.svg").write_text(plot.render(results))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
