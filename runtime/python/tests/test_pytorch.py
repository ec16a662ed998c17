"""The GPU suite's checks with PyTorch, on CPU tensors."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("torch"), reason="NOT RUN: PyTorch is not installed"
)


def run(*words):
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    here = Path(__file__).parent
    return subprocess.run([sys.executable, *words], cwd=here, env=settings, timeout=300).returncode


@pytest.mark.parametrize(
    ("ranks", "command"),
    [
        (2, "../examples/transformer_block.py"),
        (2, "under_torchrun.py collectives"),
        (2, "under_torchrun.py autograd"),
        (2, "verdicts_under_torchrun.py skipping"),
        (2, "verdicts_under_torchrun.py closing_early"),
        (2, "verdicts_under_torchrun.py missing_a_replay"),
        (3, "verdicts_under_torchrun.py in_a_subgroup"),
    ],
)
def test_under_torchrun(ranks, command):
    launch = (
        f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
    )
    assert run(*launch.split(), *command.split()) == 0


def test_all_reduces_beside_matmuls():
    assert run("beside_matmul.py", "2", "--rounds", "4") == 0
