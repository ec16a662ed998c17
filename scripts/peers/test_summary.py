import json
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

import plot
from results import Results, Row
from summary import markdown

NORM = {"op": "kARResidualRMSNorm", "hidden": 384, "buffers": "ordinary"}


def row(method: str, size: int, time: float, buffers: str = "symmetric", **others: object) -> Row:
    fields = {"method": method, "bytes": size, "time_us": time, "buffers": buffers, "wrong": 0}
    return {"op": "all_reduce", **fields, **others}


def report(*rows: Row, **versions: str) -> str:
    return json.dumps({"results": rows, "versions": versions, "comparisons_unavailable": {}})


def lines(*rows: Row) -> str:
    return "".join(json.dumps({"version": "9.9", **each}) + "\n" for each in rows)


# Invented times.
FILES = {
    "hardware.txt": "8 ranks shared one <GPU>\n",
    "sizes.txt": "1024 2048\n",
    "expected.txt": "symheap symmetric all_reduce 0\nflashinfer ordinary all_reduce 0\n",
    "unfinished.txt": "sglang kAllReduce 1 1024\n",
    "symheap-symmetric.json": report(
        row("one_shot_ll", 1024, 2), row("two_shot", 2048, 4), row("copy", 1024, 1)
    ),
    "symheap-pooled.json": report(
        row("one_shot_ll", 1024, 2, "pooled"), row("two_shot", 2048, 9, "pooled")
    ),
    "symheap-ordinary.json": report(row("one_shot_ll", 1024, 3, "ordinary")),
    "symheap-in-place.json": report(row("two_shot", 1024, 1.5, in_place=True)),
    "symheap-fused.json": report(
        row("two_shot", 768, 5) | NORM,
        row("two_shot", 1536, 6) | NORM,
        row("unfused", 768, 1) | NORM,
        row("two_shot", 768, 5) | NORM | {"op": "kARRMSNorm"},
    ),
    "symheap-barrier.json": report(
        row("hierarchical", 0, 2, op="barrier"), row("nvshmem", 0, 7, op="barrier"), nvshmem="3.4"
    ),
    "nccl.json": report(
        row("one_shot_ll", 1024, 1, "ordinary"),
        row("nccl", 1024, 3, "ordinary"),
        row("nccl", 2048, 40, "ordinary"),
        row("nccl_window", 1024, 5, "ordinary"),
        row("nccl_window", 2048, 32, "ordinary"),
        nccl="2.99",
    ),
    "pytorch.jsonl": lines(
        row("pytorch", 1024, 4), row("pytorch", 1024, 6), row("pytorch", 2048, 1, wrong=7)
    )
    + '{"op": "all',
    "pytorch.failed": "it did not end within 20 s\n",
    "sglang.jsonl": lines(
        row("sglang", 1024, 8, "ordinary", sharing="even", hidden=512),
        row("sglang", 2048, 30, "ordinary", sharing="roomy", hidden=1024),
        row("sglang", 2048, 24, "ordinary", sharing="roomy_no_pdl", hidden=1024),
    ),
    "flashinfer.jsonl": lines(
        row("flashinfer", 768, 10) | NORM, row("flashinfer", 1536, 48) | NORM
    ),
}


class SummaryTest(unittest.TestCase):
    def setUp(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for name, contents in FILES.items():
                Path(folder, name).write_text(contents)
            self.results = Results.load(Path(folder))
        self.text = markdown(self.results)

    def cells(self, start: str) -> list[str]:
        """The rest of the one row that starts so."""
        [found] = [text for text in self.text.splitlines() if text.startswith(f"| {start} |")]
        return [cell.strip() for cell in found.removeprefix(f"| {start} |").split("|")[:-1]]

    def test_one_table_has_every_library_and_pattern_with_its_version(self) -> None:
        [table] = [part for part in self.text.split("\n\n") if part.startswith("| Call |")]
        self.assertIn("| All-reduce | NCCL 2.99 | symmetric | 5.00 | 32.00 |", table)
        self.assertIn("| All-reduce | FlashInfer | ordinary | none | none |", table)
        self.assertIn("H = 384 | FlashInfer 9.9 | ordinary | 10.00 | 48.00 |", table)

    def test_a_figure_says_how_the_gpu_was_shared(self) -> None:
        self.assertEqual(
            self.cells("All-reduce | SGLang push 9.9"), ["ordinary", "8.00", "24.00 (b)"]
        )
        self.assertRegex(self.text, r"\n\(b\) With twice the MPS .* without PDL\.")
        self.assertNotIn("(a)", self.text)

    def test_speedups_are_over_the_fastest_correct_peer(self) -> None:
        over_all = self.cells("Speed-up of symmetric over all peers")
        over_like = self.cells(
            "Speed-up of symmetric over peers on symmetric or registered buffers"
        )
        self.assertEqual(over_all[:3], ["1.50", "6.00", "3.00"])
        self.assertEqual(over_like, ["2.00", "8.00", "4.00", "PyTorch (symmetric) at 2K"])

    def test_a_mean_names_all_that_it_lacks_and_our_time_is_from_our_own_job(self) -> None:
        lacks = "symheap (ordinary) at 2K; FlashInfer (ordinary) at 1K, 2K; "
        lacks += "SGLang push (ordinary) at 2K"
        cells = self.cells("Speed-up of ordinary over peers on ordinary buffers")
        self.assertEqual(cells, ["1.00", "none", "1.00", lacks])

    def test_our_buffers_are_set_against_symmetric_ones(self) -> None:
        self.assertEqual(self.cells("Time of pooled / symmetric"), ["1.00", "2.25", "1.50", ""])

    def test_our_time_in_place_has_a_line_and_a_speedup_of_its_own(self) -> None:
        self.assertEqual(self.cells("All-reduce | symheap in place"), ["symmetric", "1.50", "none"])
        self.assertEqual(self.cells("All-reduce | **symheap** | symmetric"), ["2.00", "4.00"])
        self.assertEqual(self.cells("Speed-up in place over all peers")[0], "2.00")

    def test_fused_calls_are_compared_at_whole_rows(self) -> None:
        cells = self.cells("Speed-up of kARResidualRMSNorm, H = 384 over FlashInfer")
        self.assertEqual(cells, ["2.00", "8.00", "4.00", ""])
        self.assertIn("Geometric mean of 2 of the 2 fused points: 4.00.", self.text)
        self.assertIn("No peer was timed on kARRMSNorm, H = 384.", self.text)

    def test_the_text_has_the_barrier_the_troubles_and_the_caveat(self) -> None:
        self.assertIn("**symheap** 2.00, NVSHMEM 3.4 7.00, a speed-up of 3.50.", self.text)
        self.assertIn("PyTorch (symmetric), All-reduce, 2K: 7 wrong elements", self.text)
        self.assertIn("The job pytorch failed: it did not end", self.text)
        self.assertIn("one <GPU> under MPS, so these are not NVLink figures", self.text)

    def test_the_plot_draws_each_line_that_has_two_sizes(self) -> None:
        svg = ElementTree.fromstring(plot.render(self.results))
        self.assertEqual(len(svg.findall(".//{*}polyline")), 7)
