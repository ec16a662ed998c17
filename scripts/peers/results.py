"""Sorts the rows that the jobs of one run wrote into tables that compare like with like."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

OURS = "symheap"
PEERS = {
    "flashinfer": "FlashInfer",
    "sglang": "SGLang push",
    "pytorch": "PyTorch",
    "nccl": "NCCL",
    "nccl_window": "NCCL window",
    "nvshmem": "NVSHMEM",
}
# Shown, but never the peer to beat.
REFERENCES = {"copy": "copy floor", "unfused": "symheap unfused", "flat": "symheap flat"}

Row = dict[str, Any]


@dataclass
class Table:
    # Microseconds, by library and then by bytes.
    times: dict[str, dict[int, float]] = field(default_factory=dict)

    @property
    def sizes(self) -> list[int]:
        return sorted({size for times in self.times.values() for size in times})

    def add(self, library: str, size: int, time: float) -> None:
        """Keeps a library's best setting."""
        times = self.times.setdefault(library, {})
        times[size] = min(time, times.get(size, time))

    def speedups(self) -> dict[int, float]:
        """Over the fastest peer, at each size that both we and a peer ran."""
        peers = [times for library, times in self.times.items() if library in PEERS.values()]
        return {
            size: min(rivals) / time
            for size, time in self.times.get(OURS, {}).items()
            if (rivals := [times[size] for times in peers if size in times])
        }

    def mean_speedup(self) -> float | None:
        speedups = self.speedups()
        return geometric_mean(speedups.values()) if speedups else None


def size_name(size: int) -> str:
    return f"{size / 2**20:.4g}M" if size >= 2**20 else f"{size / 2**10:.4g}K"


def title_of(row: Row) -> str:
    if row["op"] == "barrier":
        return "Barrier"
    if row["op"] != "all_reduce":
        return f"{row['op']}, H = {row['hidden']}"
    # NCCL allocates its windows itself, whatever the job's buffers are.
    buffers = "symmetric" if row["method"] == "nccl_window" else row["buffers"]
    return f"All-reduce on {buffers} buffers"


@dataclass
class Results:
    tables: dict[str, Table] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    # What was not measured, and why.
    gaps: list[str] = field(default_factory=list)

    @classmethod
    def load(cls, jobs: Path) -> "Results":
        results = cls()
        for path in sorted(jobs.glob("*.json*")):
            for row in results.rows_in(path):
                results.add(path.stem, row)
        for path in sorted(jobs.glob("*.failed")):
            results.gaps.append(f"The rest of the {path.stem} job: {path.read_text().strip()}")
        results.tables = dict(sorted(results.tables.items()))
        return results

    def rows_in(self, path: Path) -> Iterator[Row]:
        """From a report of `stress`, or from a peer's JSON lines."""
        if path.suffix == ".jsonl":
            # A job that was stopped may have left half a line.
            yield from map(json.loads, path.read_text().split("\n")[:-1])
            return
        report = json.loads(path.read_text())
        self.versions |= report["versions"]
        self.gaps += [f"{name}: {why}" for name, why in report["comparisons_unavailable"].items()]
        yield from report["results"]

    def add(self, job: str, row: Row) -> None:
        library = (PEERS | REFERENCES).get(row["method"], OURS)
        # A peer's job times us again. The faster of two tries would favour us.
        if library == OURS and not job.startswith(OURS):
            return
        if "version" in row:
            self.versions[row["method"]] = row["version"]
        title, size = title_of(row), row.get("bytes", 0)
        if "skipped" in row or row.get("wrong"):
            why = row.get("skipped") or f"{row['wrong']} wrong elements"
            self.gaps.append(f"{library}, {title}, {size_name(size)}: {why}")
        else:
            self.tables.setdefault(title, Table()).add(library, size, row["time_us"])
