"""Times PyTorch's symmetric-memory all-reduces and barrier, as one rank of an Open MPI job.

The method is that of `stress bench`. Rank 0 writes a JSON line for each timing as it goes.
"""

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

ROTATION = 4
CALLS = 50
REPLAYS = 7
ELEMENT_BYTES = 2


def random_input(slot: int, rank: int, count: int) -> torch.Tensor:
    """Small integers, so that their sums are exact in bf16, in any order."""
    generator = torch.Generator("cuda").manual_seed(rank * ROTATION + slot)
    return torch.randint(-15, 16, (count,), generator=generator, device="cuda").bfloat16()


class Bench:
    """Every method is collective."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path = path
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.group = dist.group.WORLD.group_name
        count, slots = max_bytes // ELEMENT_BYTES, range(ROTATION)
        self.inputs = [random_input(slot, self.rank, count) for slot in slots]
        self.sums = [torch.zeros_like(tensor) for tensor in self.inputs]
        for slot, total in enumerate(self.sums):
            for rank in range(self.ranks):
                total += random_input(slot, rank, count)
        self.buffers = [symm_mem.empty(count, dtype=torch.bfloat16, device="cuda:0") for _ in slots]
        self.handles = [symm_mem.rendezvous(buffer, self.group) for buffer in self.buffers]

    def barrier(self) -> None:
        self.handles[0].barrier()

    def capture(self, issue: Callable[[int], object]) -> torch.cuda.CUDAGraph:
        """A graph of `issue` on the slots in rotation, after a warm-up."""
        for slot in range(ROTATION):
            issue(slot)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        for call in range(CALLS):
            issue(call % ROTATION)
        graph.capture_end()
        return graph

    def time(self, graph: torch.cuda.CUDAGraph) -> dict[str, float]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        times = torch.zeros(REPLAYS)
        for replay in range(REPLAYS):
            graph.replay()
            self.barrier()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[replay] = start.elapsed_time(end) * 1000 / CALLS
        dist.all_reduce(times, dist.ReduceOp.MAX)
        return {"time_us": float(times.median()), "spread_us": float(times.max() - times.min())}

    def measure_barrier(self) -> None:
        timing = self.time(self.capture(lambda _: self.barrier()))
        self.write(op="barrier", bytes=0, wrong=0, **timing)

    def measure_all_reduce(self, size: int, one_shot: bool) -> None:
        count = size // ELEMENT_BYTES
        buffers = [buffer[:count] for buffer in self.buffers]
        outputs = [torch.empty_like(buffer) for buffer in buffers] if one_shot else buffers

        def issue(slot: int) -> None:
            if one_shot:
                torch.ops.symm_mem.one_shot_all_reduce_out(
                    buffers[slot], "sum", self.group, outputs[slot]
                )
            else:
                torch.ops.symm_mem.two_shot_all_reduce_(buffers[slot], "sum", self.group)

        def refill() -> None:
            for output, buffer, values in zip(outputs, buffers, self.inputs, strict=True):
                output.fill_(float("nan"))
                buffer.copy_(values[:count])

        refill()
        timing = self.time(self.capture(issue))
        # Repeated sums in place are rounded and then overflow, so the checked ones start afresh.
        refill()
        wrong = torch.zeros(1, dtype=torch.int64)
        for slot, output in enumerate(outputs):
            issue(slot)
            wrong += int((output != self.sums[slot][:count]).sum())
        dist.all_reduce(wrong)
        setting = "one_shot" if one_shot else "two_shot"
        self.write(op="all_reduce", setting=setting, bytes=size, wrong=int(wrong), **timing)

    def write(self, **fields: object) -> None:
        if self.rank == 0:
            row = {"method": "pytorch", "version": torch.__version__, "buffers": "symmetric"}
            with self.path.open("a") as rows:
                print(json.dumps(row | fields), file=rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path, help="the file to append to")
    parser.add_argument("sizes", type=int, nargs="*", help="of the all-reduces, in bytes")
    parser.add_argument("--barrier", action="store_true", help="time the barrier too")
    args = parser.parse_args()

    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    torch.cuda.set_device(0)
    # The default stream cannot be captured.
    torch.cuda.set_stream(torch.cuda.Stream())
    dist.init_process_group(
        "gloo",
        init_method=f"file://{args.rows.resolve().with_suffix('.store')}",
        rank=int(os.environ["OMPI_COMM_WORLD_RANK"]),
        world_size=int(os.environ["OMPI_COMM_WORLD_SIZE"]),
    )
    bench = Bench(args.rows, max(args.sizes, default=8192))
    if args.barrier:
        bench.measure_barrier()
    for size in args.sizes:
        for one_shot in (True, False):
            bench.measure_all_reduce(size, one_shot)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
