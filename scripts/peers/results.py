"""Gathers the rows that the jobs of one run wrote into lines: one library on one kind of call."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

OURS = "symheap"
IN_PLACE = "in_place"
# By the method in a row. Any other method is one of ours.
PEERS = {
    "flashinfer": "FlashInfer",
    "sglang": "SGLang push",
    "sglang_pull": "SGLang pull",
    "pytorch": "PyTorch",
    "nccl": "NCCL",
    "nvshmem": "NVSHMEM",
}
# Shown, but never the peer to beat.
REFERENCES = {
    "copy": "copy floor",
    "unfused": "symheap unfused",
    "flat": "symheap flat",
    IN_PLACE: "symheap in place",
}
BUFFERS = ["symmetric", "pooled", "registered", "ordinary"]
ELEMENT_BYTES = 2

Row = dict[str, Any]


def size_name(size: int) -> str:
    if size < 2**10:
        return str(size)
    return f"{size / 2**20:.6g}M" if size >= 2**20 else f"{size / 2**10:.6g}K"


class Call(NamedTuple):
    op: str
    # Of a fused pattern, and otherwise 0.
    hidden: int = 0

    @classmethod
    def of(cls, op: str, hidden: int | None) -> "Call":
        return SUM if op in ("all_reduce", "kAllReduce") else cls(op, hidden or 0)

    @property
    def title(self) -> str:
        if self.hidden:
            return f"{self.op}, H = {self.hidden}"
        return "All-reduce" if self == SUM else "Barrier"

    def bytes_at(self, size: int) -> int:
        """What is timed for a size that was asked for."""
        row = self.hidden * ELEMENT_BYTES
        return max(size // row, 1) * row if row else size


SUM, BARRIER = Call("all_reduce"), Call("barrier")


class Figure(NamedTuple):
    time_us: float
    # How the ranks shared the GPU, as in harness/sharing.cuh.
    sharing: str = "even"


@dataclass
class Line:
    call: Call
    method: str
    buffers: str
    versions: set[str] = field(default_factory=set)
    # The fastest correct setting, by the bytes that were timed.
    figures: dict[int, Figure] = field(default_factory=dict)
    # The bytes at which it was given up, so that its fastest setting may be missing.
    unfinished: set[int] = field(default_factory=set)

    @property
    def library(self) -> str:
        return (PEERS | REFERENCES).get(self.method, OURS)

    @property
    def name(self) -> str:
        return self.library if self.method == "copy" else f"{self.library} ({self.buffers})"

    def is_whole_at(self, size: int) -> bool:
        return size in self.figures and size not in self.unfinished

    def place(self) -> tuple[Call, int, int, str]:
        kind = 0 if self.method == OURS else 1 if self.method in PEERS else 2
        return self.call, kind, BUFFERS.index(self.buffers), self.library


@dataclass
class Results:
    hardware: str
    sizes: list[int]
    lines: list[Line] = field(default_factory=list)
    # What went wrong on the way.
    troubles: list[str] = field(default_factory=list)

    @classmethod
    def load(cls, jobs: Path) -> "Results":
        def records(name: str) -> list[list[str]]:
            return [text.split() for text in (jobs / name).read_text().splitlines()]

        hardware = (jobs / "hardware.txt").read_text().strip()
        results = cls(hardware, [int(size) for size in records("sizes.txt")[0]])
        for method, buffers, op, hidden in records("expected.txt"):
            results.line(Call.of(op, int(hidden)), method, buffers)
        for path in sorted(jobs.glob("*.json*")):
            for row in results.rows_in(path):
                results.add(path.stem, row)
        for peer, op, tokens, hidden in records("unfinished.txt"):
            for line in results.lines_of(Call.of(op, int(hidden))):
                if line.method.startswith(peer):
                    line.unfinished.add(int(tokens) * int(hidden) * ELEMENT_BYTES)
        for path in sorted(jobs.glob("*.failed")):
            results.troubles.append(f"The job {path.stem} failed: {path.read_text().strip()}")
        results.lines.sort(key=lambda line: (line.call != SUM, line.place()))
        return results

    @property
    def calls(self) -> list[Call]:
        """Those that have sizes."""
        return list(dict.fromkeys(line.call for line in self.lines if line.call != BARRIER))

    def lines_of(self, call: Call) -> list[Line]:
        return [line for line in self.lines if line.call == call]

    def line(self, call: Call, method: str, buffers: str) -> Line:
        """Adds it if it is new."""
        for line in self.lines_of(call):
            if (line.method, line.buffers) == (method, buffers):
                return line
        self.lines.append(Line(call, method, buffers))
        return self.lines[-1]

    def rows_in(self, path: Path) -> Iterator[Row]:
        """From a report of `stress`, or from a peer's JSON lines."""
        if path.suffix == ".jsonl":
            # A job that was stopped may have left half a line.
            yield from map(json.loads, path.read_text().split("\n")[:-1])
            return
        report = json.loads(path.read_text())
        unavailable = report["comparisons_unavailable"]
        self.troubles += [f"{name} is unavailable: {why}" for name, why in unavailable.items()]
        for row in report["results"]:
            # NCCL allocates its windows itself, whatever the job's buffers are.
            if row["method"] == "nccl_window":
                row |= {"method": "nccl", "buffers": "symmetric"}
            elif row.get("in_place"):
                row["method"] = IN_PLACE
            elif row["method"] not in PEERS | REFERENCES:
                row["method"] = OURS
            yield {"version": report["versions"].get(row["method"]), **row}

    def add(self, job: str, row: Row) -> None:
        # A peer's job times us again. The faster of two tries would favour us.
        if row["method"] == OURS and not job.startswith(OURS):
            return
        line = self.line(Call.of(row["op"], row.get("hidden")), row["method"], row["buffers"])
        size = row["bytes"]
        if "skipped" in row or row["wrong"]:
            why = row.get("skipped") or f"{row['wrong']} wrong elements"
            self.troubles.append(f"{line.name}, {line.call.title}, {size_name(size)}: {why}")
            return
        if row["version"]:
            line.versions.add(row["version"])
        figure = Figure(row["time_us"], row.get("sharing", "even"))
        line.figures[size] = min(figure, line.figures.get(size, figure))
