"""Data-parallel training with PyTorch's own NCCL back end. It knows nothing of symheap.

    LD_PRELOAD=libsymheap_nccl.so torchrun --nproc-per-node 8 train.py

It fails unless the loss falls and all ranks end with the same weights. With --skip, the last rank
leaves out a call, so that the job hangs.
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def train(device: torch.device) -> torch.Tensor:
    """Returns the weights."""
    layers = torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 1)
    model = DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
    optimizer = torch.optim.Adam(model.parameters())
    losses = torch.zeros(200, device=device)
    for step in range(len(losses)):
        batch = torch.randn(64, 256, device=device)
        loss = torch.nn.functional.mse_loss(model(batch), batch.mean(1, keepdim=True) * 16)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses[step] = loss.detach()

    dist.all_reduce(losses)
    first, last = (losses[[0, -1]] / dist.get_world_size()).tolist()
    if dist.get_rank() == 0:
        print(f"the loss went from {first:.3f} to {last:.3f}")
    assert last < first / 4
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", choices=["nccl", "gloo"], default="nccl")
    parser.add_argument("--skip", action="store_true")
    options = parser.parse_args()

    device = torch.device("cpu")
    if options.backend == "nccl":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group(options.backend)
    torch.manual_seed(dist.get_rank())
    weights = train(device)

    if options.skip and dist.get_rank() == dist.get_world_size() - 1:
        time.sleep(3600)
    everyones = [torch.empty_like(weights) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, weights)
    assert all(torch.equal(theirs, weights) for theirs in everyones)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
