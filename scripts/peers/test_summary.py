import json
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

import plot
from results import Results, Row
from summary import markdown

SYMMETRIC, ORDINARY = "All-reduce on symmetric buffers", "All-reduce on ordinary buffers"


def row(method: str, size: int, time: float, buffers: str = "symmetric", wrong: int = 0) -> Row:
    fields = {"method": method, "bytes": size, "time_us": time, "buffers": buffers, "wrong": wrong}
    return {"op": "all_reduce", **fields}


def report(*rows: Row) -> str:
    return json.dumps({"results": rows, "versions": {}, "comparisons_unavailable": {}})


def lines(*rows: Row) -> str:
    return "".join(json.dumps(each) + "\n" for each in rows)


# Invented times.
FILES = {
    "symheap-symmetric.json": report(
        row("one_shot_ll", 1024, 2),
        row("two_shot", 2048, 4),
        row("two_shot", 4096, 9),
        row("copy", 1024, 1),
    ),
    "symheap-ordinary.json": report(row("one_shot_ll", 1024, 3, "ordinary")),
    "nccl.json": report(
        row("one_shot_ll", 1024, 1, "ordinary"),
        row("nccl", 1024, 3.75, "ordinary"),
        row("nccl_window", 1024, 5, "ordinary"),
        row("nccl_window", 2048, 32, "ordinary"),
    ),
    "pytorch.jsonl": lines(
        row("pytorch", 1024, 4), row("pytorch", 1024, 6), row("pytorch", 2048, 1, wrong=7)
    )
    + '{"op": "all',
    "pytorch.failed": "it did not end within 20 s\n",
}


class SummaryTest(unittest.TestCase):
    def setUp(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for name, contents in FILES.items():
                Path(folder, name).write_text(contents)
            self.results = Results.load(Path(folder))

    def test_speedups_are_over_the_fastest_correct_peer_on_like_buffers(self) -> None:
        self.assertEqual(self.results.tables[SYMMETRIC].speedups(), {1024: 2, 2048: 8})

    def test_our_time_comes_from_our_own_job(self) -> None:
        self.assertEqual(self.results.tables[ORDINARY].speedups(), {1024: 1.25})

    def test_the_text_has_the_means_the_gaps_and_the_caveat(self) -> None:
        text = markdown(self.results, "8 ranks shared one GPU")
        self.assertIn("| **Speed-up** | 2.00x | 8.00x |  |", text)
        self.assertIn("Geometric mean of 2 sizes: 4.00x", text)
        self.assertIn(f"PyTorch, {SYMMETRIC}, 2K: 7 wrong elements", text)
        self.assertIn("pytorch job: it did not end", text)
        self.assertIn("shared one GPU under MPS, so these are not NVLink figures", text)

    def test_the_plot_has_a_line_a_library(self) -> None:
        svg = ElementTree.fromstring(plot.render(self.results.tables, "<GPU>"))
        self.assertEqual(len(svg.findall(".//{*}polyline")), 4)
