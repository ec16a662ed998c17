"""Prints the results of a run as Markdown, and saves them with a plot.

usage: summary.py FOLDER
"""

import sys
from pathlib import Path
from statistics import geometric_mean

import plot
from results import OURS, REFERENCES, Results, Table, size_name


def table_lines(table: Table) -> list[str]:
    def line(label: str, cells: dict[int, str]) -> str:
        return "| " + " | ".join([label, *(cells.get(size, "") for size in table.sizes)]) + " |"

    lines = [line("", {size: size_name(size) if size else "Time" for size in table.sizes})]
    lines.append("|---" + "|---:" * len(table.sizes) + "|")
    for library in sorted(table.times, key=lambda n: (n != OURS, n in REFERENCES.values(), n)):
        lines.append(line(library, {size: f"{t:,.2f}" for size, t in table.times[library].items()}))
    if speedups := table.speedups():
        lines.append(line("**Speed-up**", {size: f"{s:.2f}x" for size, s in speedups.items()}))
    if len(speedups) > 1:
        lines += ["", f"Geometric mean of {len(speedups)} sizes: {table.mean_speedup():.2f}x."]
    return lines


def markdown(results: Results, hardware: str) -> str:
    lines = [
        f"{hardware} under MPS, so these are not NVLink figures. Times are microseconds a call,",
        "in bf16, each peer in its fastest setting. A speed-up is over the fastest peer.",
    ]
    for title, table in results.tables.items():
        lines += ["", f"### {title}", "", *table_lines(table)]
    fused = [
        speedup
        for title, table in results.tables.items()
        if title.startswith("kAR")
        for speedup in table.speedups().values()
    ]
    if fused:
        lines += ["", f"Geometric mean of {len(fused)} fused points: {geometric_mean(fused):.2f}x."]
    if results.gaps:
        lines += ["", "### Not measured", "", *(f"- {gap}" for gap in results.gaps)]
    versions = ", ".join(f"{name} {version}" for name, version in sorted(results.versions.items()))
    return "\n".join([*lines, "", f"Versions: {versions}.", ""])


def main(folder: Path) -> None:
    results = Results.load(folder / "jobs")
    hardware = (folder / "jobs/hardware.txt").read_text().strip()
    text = markdown(results, hardware)
    print(text, end="")
    (folder / "summary.md").write_text(text)
    (folder / "summary.svg").write_text(plot.render(results.tables, hardware))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
