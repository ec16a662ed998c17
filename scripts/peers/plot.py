"""Draws time against size as SVG, a panel a table, on logarithmic axes."""

from html import escape
from math import ceil, floor, log10

from results import OURS, PEERS, REFERENCES, Table, size_name

COLUMNS = 2
PANEL_WIDTH, PANEL_HEIGHT, HEADER = 440, 250, 30
# The axes inside a panel. Its legend is to their right.
LEFT, RIGHT, TOP, BOTTOM = 50, 320, 30, 215
PEER_COLOURS = ["#0072b2", "#009e73", "#e69f00", "#56b4e9", "#cc79a7", "#7b5aa6"]
COLOURS = {OURS: "#d55e00", **dict(zip(PEERS.values(), PEER_COLOURS, strict=True))}


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def panel(title: str, table: Table) -> list[str]:
    logs = [log10(time) for times in table.times.values() for time in times.values()]
    low = floor(min(logs))
    high = max(ceil(max(logs)), low + 1)
    first, last = table.sizes[0], table.sizes[-1]

    def x(size: int) -> float:
        return LEFT + (RIGHT - LEFT) * log10(size / first) / log10(last / first)

    def y(time: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (log10(time) - low) / (high - low)

    parts = [text(LEFT, TOP - 12, title, 'font-weight="bold"')]
    for time in (10.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{LEFT} {y(time):.0f}H{RIGHT}" stroke="#ddd"/>')
        parts.append(text(LEFT - 6, y(time) + 4, f"{time:g}", 'text-anchor="end"'))
    for size in table.sizes:
        parts.append(text(x(size), BOTTOM + 16, size_name(size), 'text-anchor="middle"'))
    for place, (library, times) in enumerate(sorted(table.times.items())):
        colour = COLOURS.get(library, "#777")
        points = " ".join(f"{x(size):.1f},{y(time):.1f}" for size, time in sorted(times.items()))
        style = f'stroke="{colour}" stroke-width="{3 if library == OURS else 1.5}"'
        if library in REFERENCES.values():
            style += ' stroke-dasharray="4 3"'
        parts.append(f'<polyline points="{points}" fill="none" {style}/>')
        parts.append(text(RIGHT + 14, TOP + 10 + 16 * place, library, f'fill="{colour}"'))
    return parts


def render(tables: dict[str, Table], hardware: str) -> str:
    panels = [panel(title, table) for title, table in tables.items() if len(table.sizes) > 1]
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
