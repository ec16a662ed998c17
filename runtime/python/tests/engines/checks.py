"""What the checks of the engines share. They use GPUs if each rank can have one."""

import os
from contextlib import contextmanager
from unittest import TestCase

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
assert_close = torch.testing.assert_close

if DEVICE == "cuda":
    torch.cuda.set_device(RANK)


def terms(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-9, 10, shape, generator=generator).to(DEVICE, torch.float32)


def total(*shape):
    return sum(terms(rank, *shape) for rank in range(RANKS))


def norm(rows, gamma, eps):
    return torch.nn.functional.rms_norm(rows, gamma.shape, gamma, eps)


@contextmanager
def warnings_of_symheap():
    with TestCase().assertLogs("symheap", "WARNING") as logs:
        yield logs.output
