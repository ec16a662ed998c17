"""The ratios by which symheap is judged, and what their means are missing."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import geometric_mean

from results import BUFFERS, IN_PLACE, OURS, PEERS, SUM, Call, Line, Results, size_name

# Other ranks reach these without a copy.
DIRECT = ("symmetric", "registered")
# Our buffers, and those of the peers that they are set against.
CONTESTS = [
    ("symmetric", "all peers", BUFFERS),
    ("pooled", "all peers", BUFFERS),
    ("symmetric", "peers on symmetric or registered buffers", DIRECT),
    ("pooled", "peers on symmetric or registered buffers", DIRECT),
    ("registered", "peers on registered or ordinary buffers", ("registered", "ordinary")),
    ("ordinary", "peers on ordinary buffers", ("ordinary",)),
]


@dataclass(frozen=True)
class Ratio:
    """The time of the fastest of `above`, over that of `below`."""

    title: str
    above: list[Line]
    below: Line
    sizes: list[int]

    @property
    def call(self) -> Call:
        return self.below.call

    @property
    def timed(self) -> list[int]:
        """Sizes that come to the same rows count once."""
        return sorted({self.call.bytes_at(size) for size in self.sizes})

    def values(self) -> dict[int, float]:
        """By the bytes that were timed."""
        return {
            size: min(rivals).time_us / self.below.figures[size].time_us
            for size in self.timed
            if size in self.below.figures
            and (rivals := [line.figures[size] for line in self.above if size in line.figures])
        }

    def mean(self) -> float | None:
        values = self.values()
        return geometric_mean(values.values()) if values else None

    def lacks(self) -> list[str]:
        """Each figure without which the mean may be off."""
        return [
            f"{line.name} at {', '.join(sizes)}"
            for line in [self.below, *self.above]
            if (sizes := [size_name(size) for size in self.timed if not line.is_whole_at(size)])
        ]


def ours_in(results: Results, call: Call) -> dict[str, Line]:
    return {line.buffers: line for line in results.lines_of(call) if line.method == OURS}


def peers_in(results: Results, call: Call) -> list[Line]:
    return [line for line in results.lines_of(call) if line.method in PEERS]


def plain_speedups(results: Results) -> Iterator[Ratio]:
    ours = ours_in(results, SUM)
    for buffers, whom, theirs in CONTESTS:
        rivals = [line for line in peers_in(results, SUM) if line.buffers in theirs]
        if buffers in ours and rivals:
            yield Ratio(f"Speed-up of {buffers} over {whom}", rivals, ours[buffers], results.sizes)
    for line in results.lines_of(SUM):
        if line.method == IN_PLACE and (rivals := peers_in(results, SUM)):
            yield Ratio("Speed-up in place over all peers", rivals, line, results.sizes)


def buffer_costs(results: Results) -> Iterator[Ratio]:
    ours = ours_in(results, SUM)
    if (symmetric := ours.pop("symmetric", None)) is None:
        return
    for buffers, line in ours.items():
        yield Ratio(f"Time of {buffers} / symmetric", [line], symmetric, results.sizes)
    for line in results.lines_of(SUM):
        if line.method == "copy":
            yield Ratio("Time of symmetric / copy floor", [symmetric], line, results.sizes)


def fused_speedups(results: Results) -> Iterator[Ratio]:
    for call in results.calls:
        ours, rivals = ours_in(results, call).get("ordinary"), peers_in(results, call)
        if call != SUM and ours and rivals:
            whom = " and ".join(line.library for line in rivals)
            yield Ratio(f"Speed-up of {call.title} over {whom}", rivals, ours, results.sizes)
