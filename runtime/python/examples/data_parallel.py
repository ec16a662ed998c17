"""Trains a small model under DDP and under FSDP2, with the back end "symheap" and with another.

    torchrun --standalone --nproc-per-node 3 data_parallel.py

The losses must match. Nothing here imports symheap: PyTorch finds the back end by its name.
"""

import argparse
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, BATCH, STEPS = 32, 16, 5
# Back ends add in different orders.
TOLERANCE = 1e-5


def replicated(model: nn.Sequential, group: dist.ProcessGroup) -> nn.Module:
    return DistributedDataParallel(model, process_group=group)


def sharded(model: nn.Sequential, group: dist.ProcessGroup) -> nn.Module:
    mesh = DeviceMesh.from_group(group, DEVICE)
    for block in model:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(
    distribute: Callable[[nn.Sequential, dist.ProcessGroup], nn.Module], group: dist.ProcessGroup
) -> Tensor:
    """The mean loss of each step. Each rank has data of its own."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(3)]
    model = distribute(nn.Sequential(*blocks).to(DEVICE), group)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    torch.manual_seed(1 + dist.get_rank())
    data, losses = torch.randn(BATCH, WIDTH).to(DEVICE), torch.zeros(STEPS, device=DEVICE)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(data), data.sin())
        loss.backward()
        optimizer.step()
        losses[step] = loss.detach()
    dist.all_reduce(losses, group=group)
    return losses / group.size()


def main() -> None:
    gpus = torch.cuda.device_count()
    parser = argparse.ArgumentParser(description=__doc__)
    usual = "nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo"
    parser.add_argument("--reference", default=usual, help="the back end to compare with")
    reference = parser.parse_args().reference

    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("symheap")
    groups = {"symheap": dist.group.WORLD, reference: dist.new_group(backend=reference)}
    for name, distribute in {"DDP": replicated, "FSDP2": sharded}.items():
        losses = {backend: train(distribute, group) for backend, group in groups.items()}
        for backend, own in losses.items() if dist.get_rank() == 0 else ():
            print(f"{name} on {backend}:", *(f"{loss:.6f}" for loss in own))
        if not torch.allclose(losses["symheap"], losses[reference], rtol=TOLERANCE):
            raise SystemExit(f"FAIL: the losses under {name} differ")
    if dist.get_rank() == 0:
        print("PASS")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
