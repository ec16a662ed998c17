"""What the checks under torchrun share. They use a GPU if there is one."""

import os
import sys

import torch
import torch.distributed as dist

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def filled(value, *shape, dtype=torch.bfloat16):
    return torch.full(shape, value, dtype=dtype, device=DEVICE)


def run_named(*checks):
    """Those that the command's arguments name."""
    by_name = {check.__name__: check for check in checks}
    chosen = [by_name[name] for name in sys.argv[1:]]
    assert chosen, f"name some of {list(by_name)}"
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    for check in chosen:
        check()
        dist.barrier()
    dist.destroy_process_group()
