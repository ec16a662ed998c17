"""Times eager `torch.distributed.all_reduce` on GPUs, the host's share included, against NCCL.

torchrun --standalone --nproc-per-node 8 all_reduce_latency.py
"""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist

SIZES = [8 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 32 << 20]
BURSTS = 7


def microseconds(group: dist.ProcessGroup, data: torch.Tensor, calls: int) -> float:
    """For one call: the slowest rank, and the median burst."""
    times = torch.zeros(1 + BURSTS)
    for burst in range(len(times)):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            dist.all_reduce(data, group=group)
        if data.is_cuda:
            torch.cuda.synchronize()
        times[burst] = (time.perf_counter() - start) * 1e6 / calls
    # The first burst compiles and connects.
    timed = times[1:].to(data.device)
    dist.all_reduce(timed, dist.ReduceOp.MAX)
    return float(timed.median())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference", default="nccl", help="the back end to compare with")
    parser.add_argument("--bytes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--calls", type=int, default=200, help="in a burst")
    args = parser.parse_args()

    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("symheap")
    groups = [dist.group.WORLD, dist.new_group(backend=args.reference)]
    lines, ratios = [f"{'bytes':>10} {'symheap, us':>12} {args.reference + ', us':>12}"], []
    for size in args.bytes:
        data = torch.zeros(size // 2, dtype=torch.bfloat16, device="cuda" if gpus else "cpu")
        ours, theirs = (microseconds(group, data, args.calls) for group in groups)
        lines.append(f"{size:>10} {ours:>12.1f} {theirs:>12.1f}")
        ratios.append(theirs / ours)
    mean, where = statistics.geometric_mean(ratios), "" if gpus else ", on the simulator"
    if dist.get_rank() == 0:
        print(
            *lines, f"Speed-up{where}: {mean:.2f} on average, {min(ratios):.2f} at least", sep="\n"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
