"""Draws time against size as SVG, a panel for each kind of call, on logarithmic axes."""

from collections.abc import Iterator
from html import escape
from math import ceil, floor, log10

from results import IN_PLACE, OURS, PEERS, SUM, Line, Results, size_name

COLUMNS = 2
PANEL_WIDTH, PANEL_HEIGHT, HEADER = 500, 250, 30
# The axes inside a panel. Its legend is to their right.
LEFT, RIGHT, TOP, BOTTOM = 50, 320, 30, 215
PEER_COLOURS = ["#0072b2", "#009e73", "#e69f00", "#56b4e9", "#cc79a7", "#7b5aa6"]
COLOURS = {OURS: "#d55e00", IN_PLACE: "#802f00", **dict(zip(PEERS, PEER_COLOURS, strict=True))}
# For a library's lines in one panel.
DASHES = ["none", "6 3", "2 2"]


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def panel(title: str, lines: list[Line]) -> list[str]:
    logs = [log10(figure.time_us) for line in lines for figure in line.figures.values()]
    sizes = sorted({size for line in lines for size in line.figures})
    low = floor(min(logs))
    high = max(ceil(max(logs)), low + 1)
    first, last = sizes[0], sizes[-1]

    def x(size: int) -> float:
        return LEFT + (RIGHT - LEFT) * log10(size / first) / log10(last / first)

    def y(time: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (log10(time) - low) / (high - low)

    parts = [text(LEFT, TOP - 12, title, 'font-weight="bold"')]
    for time in (10.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{LEFT} {y(time):.0f}H{RIGHT}" stroke="#ddd"/>')
        parts.append(text(LEFT - 6, y(time) + 4, f"{time:g}", 'text-anchor="end"'))
    for size in sizes:
        parts.append(text(x(size), BOTTOM + 16, size_name(size), 'text-anchor="middle"'))
    for place, line in enumerate(lines):
        colour = COLOURS.get(line.method, "#777")
        dashes = DASHES[sum(other.method == line.method for other in lines[:place])]
        style = f'stroke="{colour}" stroke-width="{3 if line.method == OURS else 1.5}"'
        style += f' stroke-dasharray="{dashes}"'
        figures = sorted(line.figures.items())
        points = " ".join(f"{x(size):.1f},{y(figure.time_us):.1f}" for size, figure in figures)
        parts.append(f'<polyline points="{points}" fill="none" {style}/>')
        parts.append(f'<path d="M{RIGHT + 8} {TOP + 6 + 16 * place}h16" {style}/>')
        parts.append(text(RIGHT + 28, TOP + 10 + 16 * place, line.name, f'fill="{colour}"'))
    return parts


def groups(results: Results) -> Iterator[tuple[str, list[Line]]]:
    for call in results.calls:
        lines = [line for line in results.lines_of(call) if len(line.figures) > 1]
        if call != SUM:
            yield call.title, lines
            continue
        ordinary = [line for line in lines if line.buffers == "ordinary"]
        yield "All-reduce on buffers that peers reach", [x for x in lines if x not in ordinary]
        yield "All-reduce on ordinary buffers", ordinary


def render(results: Results) -> str:
    panels = [panel(title, lines) for title, lines in groups(results) if lines]
    hardware = results.hardware
    width, height = COLUMNS * PANEL_WIDTH, HEADER + ceil(len(panels) / COLUMNS) * PANEL_HEIGHT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}"'
        ' font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(LEFT, 18, f"Microseconds a call, by bytes. {hardware}: these are not NVLink figures."),
    ]
    for index, contents in enumerate(panels):
        row, column = divmod(index, COLUMNS)
        move = f"translate({column * PANEL_WIDTH} {HEADER + row * PANEL_HEIGHT})"
        parts += [f'<g transform="{move}">', *contents, "</g>"]
    return "\n".join([*parts, "</svg>", ""])
