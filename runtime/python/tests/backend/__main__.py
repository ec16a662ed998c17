"""Checks of the back end, for three ranks under torchrun. They use a GPU if there is one.

Each argument names a file here, or one check as FILE.CHECK. PyTorch must find the back end itself.
A file's WORLD names another back end for its world, and IS_FATAL gives each check a new world.
"""

import importlib
import os
import sys
from unittest import SkipTest

import torch

from .rank import DEVICE, RANK, meet, world


def report(name, check):
    try:
        check()
        outcome = "passed"
    except SkipTest as reason:
        outcome = f"NOT RUN: {reason}"
    meet()
    if RANK == 0:
        print(f"{name}: {outcome}", flush=True)


if DEVICE == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())

for argument in sys.argv[1:]:
    file, _, only = argument.partition(".")
    module = importlib.import_module(f"{__package__}.{file}")
    names = [only] if only else [name for name in vars(module) if name.startswith("check_")]
    assert names, f"{file} has no checks"
    backend, is_fatal = getattr(module, "WORLD", "symheap"), getattr(module, "IS_FATAL", False)
    for together in [[name] for name in names] if is_fatal else [names]:
        with world(backend):
            for name in together:
                report(f"{file}.{name}", getattr(module, name))
