"""A tensor-parallel transformer block whose all-reduces are fused with residual and RMSNorm.

    torchrun --standalone --nproc-per-node 8 transformer_block.py

It checks itself against the unsharded block. On GPUs it runs in a CUDA graph, and is timed against
PyTorch's symmetric-memory all-reduce with a separate norm. Without a GPU it is only checked.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from torch import Tensor
from torch.nn import functional

import symheap

EPS = 1e-6
HEADS = 32
# bf16 keeps 8 bits, and the block rounds about a dozen times.
TOLERANCE = 0.02
BLOCKS_IN_GRAPH = 20
CALLS_IN_BURST = 500

# Takes the two factors of this rank's partial product, the residual and gamma. Adds the sum over
# all ranks to the residual, and returns the norm of that.
Reduce: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass
class Block:
    qkv: Tensor  # [hidden, 3, heads, head size]
    project: Tensor  # [heads, head size, hidden]
    up: Tensor  # [hidden, 2, inner]
    down: Tensor  # [inner, hidden]
    gammas: Tensor  # [2, hidden]

    @staticmethod
    def random(hidden: int) -> "Block":
        head, inner, scale = hidden // HEADS, 2 * hidden, hidden**-0.5
        shapes = [
            (hidden, 3, HEADS, head),
            (HEADS, head, hidden),
            (hidden, 2, inner),
            (inner, hidden),
        ]
        qkv, project, up, down = (torch.randn(shape) * scale for shape in shapes)
        return Block(qkv, project, up, down, 1 + torch.randn(2, hidden) / 8)

    def shard(self, rank: int, ranks: int, dtype: torch.dtype) -> "Block":
        def part(weights: Tensor, axis: int) -> Tensor:
            return weights.bfloat16().chunk(ranks, axis)[rank].contiguous().to(dtype)

        gammas = self.gammas.bfloat16().to(dtype)
        return Block(
            part(self.qkv, 2), part(self.project, 0), part(self.up, 2), part(self.down, 0), gammas
        )

    def __call__(self, normed: Tensor, residual: Tensor, reduce: Reduce) -> Tensor:
        """Updates the residual, and returns the next block's input."""
        qkv = (normed @ self.qkv.flatten(1)).unflatten(1, self.qkv.shape[1:]).permute(1, 2, 0, 3)
        attended = functional.scaled_dot_product_attention(*qkv.unsqueeze(1), is_causal=True)
        heads = attended[0].transpose(0, 1).flatten(1)
        normed = reduce(heads, self.project.flatten(0, 1), residual, self.gammas[0])
        gate, value = (normed @ self.up.flatten(1)).chunk(2, 1)
        return reduce(functional.silu(gate) * value, self.down, residual, self.gammas[1])


def add_and_norm(total: Tensor, residual: Tensor, gamma: Tensor) -> Tensor:
    return functional.rms_norm(residual.add_(total), gamma.shape, gamma, EPS)


def unsharded(left: Tensor, right: Tensor, residual: Tensor, gamma: Tensor) -> Tensor:
    return add_and_norm(left @ right, residual, gamma)


def by_symheap(communicator: symheap.Communicator, like: Tensor) -> Reduce:
    partial = communicator.empty(like.shape, like.dtype)

    def reduce(left: Tensor, right: Tensor, residual: Tensor, gamma: Tensor) -> Tensor:
        torch.mm(left, right, out=partial)
        normed = torch.empty_like(residual)
        epilogue = symheap.Epilogue(residual, gamma, norm_out=normed, eps=EPS)
        communicator.all_reduce(partial, epilogue=epilogue, pdl=True)
        return normed

    return reduce


def by_pytorch(like: Tensor, name: str) -> Reduce:
    partial = symm_mem.empty(like.shape, dtype=like.dtype, device=like.device)
    group = dist.group.WORLD.group_name
    symm_mem.rendezvous(partial, group)

    def reduce(left: Tensor, right: Tensor, residual: Tensor, gamma: Tensor) -> Tensor:
        torch.mm(left, right, out=partial)
        return add_and_norm(
            getattr(torch.ops.symm_mem, name)(partial, "sum", group), residual, gamma
        )

    return reduce


def capture(work: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = work()
    return graph, output


def error_of(block: Block, whole: Block, reduce: Reduce, like: Tensor) -> float:
    """The largest relative error on any rank, over three inputs. On a GPU, a graph is replayed."""
    normed, residual = torch.randn_like(like), torch.randn_like(like)
    if like.is_cuda:
        graph, output = capture(lambda: block(normed, residual, reduce))
    errors = []
    for _ in range(3):
        expected = whole(normed.normal_().float(), residual.normal_().float(), unsharded)
        if like.is_cuda:
            graph.replay()
        else:
            output = block(normed, residual, reduce)
        errors.append(float((output - expected).norm() / expected.norm()))
    worst = torch.tensor(errors, device="cpu").nan_to_num(nan=float("inf")).max()
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return float(worst)


def microseconds(block: Block, reduce: Reduce, like: Tensor) -> float:
    """For one block: the slowest rank, and the median of seven replays."""
    first, start = torch.randn_like(like), torch.randn_like(like)

    def stack() -> Tensor:
        normed, residual = first, start.clone()
        for _ in range(BLOCKS_IN_GRAPH):
            normed = block(normed, residual, reduce)
        return normed

    graph, _ = capture(stack)
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = torch.zeros(7, device="cpu")
    for replay in range(len(times)):
        graph.replay()
        begin.record()
        graph.replay()
        end.record()
        end.synchronize()
        times[replay] = begin.elapsed_time(end) * 1000 / BLOCKS_IN_GRAPH
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return float(times.median())


def host_microseconds(communicator: symheap.Communicator, call: Callable[[], object]) -> float:
    """What an eager call costs the host, in bursts short enough not to fill the stream."""
    times = []
    for _ in range(15):
        communicator.synchronize()
        dist.barrier()
        start = time.perf_counter()
        for _ in range(CALLS_IN_BURST):
            call()
        times.append((time.perf_counter() - start) * 1e6 / CALLS_IN_BURST)
    return statistics.median(times)


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def compare(communicator: symheap.Communicator, tokens: int, hidden: int) -> None:
    weights, like = Block.random(hidden), torch.empty(tokens, hidden, dtype=torch.bfloat16)
    block = weights.shard(communicator.rank, communicator.world_size, torch.bfloat16)
    whole = weights.shard(0, 1, torch.float32)
    contenders = {"symheap, fused": by_symheap(communicator, like)}
    for name in ["one_shot_all_reduce", "two_shot_all_reduce_"] if like.is_cuda else []:
        contenders[f"PyTorch {name} and a norm"] = by_pytorch(like, name)
    for name, reduce in contenders.items():
        error = error_of(block, whole, reduce, like)
        communicator.synchronize()
        if error > TOLERANCE:
            raise SystemExit(f"FAIL: {name} is off by {error:.3g}")
        timing = f", {microseconds(block, reduce, like):.1f} us a block" if like.is_cuda else ""
        say(f"{name}: relative error {error:.4f}{timing}")
    if like.is_cuda:
        # A default device puts Python code into every PyTorch call.
        torch.set_default_device(None)
        data = torch.zeros_like(like)
        fused = symheap.Epilogue(torch.zeros_like(like), block.gammas[0], norm_out=data)
        plain = host_microseconds(communicator, lambda: communicator.all_reduce(data))
        both = host_microseconds(
            communicator, lambda: communicator.all_reduce(data, epilogue=fused)
        )
        say(f"An eager call costs the host {plain:.1f} us, or {both:.1f} us with an epilogue")
        say(f"PyTorch's neg_ costs it {host_microseconds(communicator, data.neg_):.1f} us")


def main() -> None:
    gpus, ranks = torch.cuda.device_count(), int(os.environ["LOCAL_WORLD_SIZE"])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--hidden", type=int, default=4096 if gpus else 256)
    args = parser.parse_args()
    if args.hidden % HEADS or HEADS % int(os.environ["WORLD_SIZE"]):
        parser.error(f"the ranks must divide {HEADS} heads, and those the hidden size")

    if gpus:
        os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
        torch.set_default_device("cuda")
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    with symheap.init() as communicator:
        where = (
            "simulated" if not gpus else "sharing a GPU" if gpus < ranks else "on their own GPUs"
        )
        say(f"{communicator.world_size} ranks, {where}; {args.tokens} tokens of {args.hidden}")
        compare(communicator, args.tokens, args.hidden)
    say("PASS")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
