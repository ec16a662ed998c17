"""The GPU suite's checks with PyTorch, on CPU tensors."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("torch"), reason="NOT RUN: PyTorch is not installed"
)


HERE = Path(__file__).parent
BACKEND_CHECKS = [
    f"{file.stem}.{name}"
    for file in sorted(HERE.glob("backend/*.py"))
    for name in re.findall(r"^def (check_\w+)", file.read_text(), re.MULTILINE)
]


def run(*words, **variables):
    """Gives what it has printed, if it succeeds."""
    usual = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command, settings = [sys.executable, *words], os.environ | usual | variables
    ended = subprocess.run(
        command, cwd=HERE, env=settings, stdout=subprocess.PIPE, text=True, timeout=900
    )
    assert ended.returncode == 0, ended.stdout
    return ended.stdout


def torchrun(ranks, *words):
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node"
    return run(*launch.split(), str(ranks), *words)


@pytest.mark.parametrize(
    ("ranks", "command"),
    [
        (2, "../examples/transformer_block.py"),
        (3, "../examples/data_parallel.py"),
        (2, "under_torchrun.py collectives autograd memory_pool"),
        (2, "verdicts_under_torchrun.py skipping closing_early missing_a_replay"),
        (3, "verdicts_under_torchrun.py in_a_subgroup"),
    ],
)
def test_under_torchrun(ranks, command):
    torchrun(ranks, *command.split())


def test_all_reduces_beside_matmuls():
    run("beside_matmul.py", "2", "--rounds", "4", "--timeout", "60")


@pytest.fixture(scope="module")
def backend_outcomes():
    """One job runs all the checks, since starting PyTorch takes longer than they do."""
    files = dict.fromkeys(check.partition(".")[0] for check in BACKEND_CHECKS)
    printed = torchrun(3, "-m", "backend", *files)
    return dict(re.findall(r"(\w+\.check_\w+): (.*)", printed))


@pytest.mark.parametrize("check", BACKEND_CHECKS)
def test_the_back_end(backend_outcomes, check):
    if backend_outcomes[check].startswith("NOT RUN"):
        pytest.skip(f"{backend_outcomes[check]}: {check}")
    assert backend_outcomes[check] == "passed"


@pytest.mark.parametrize(
    ("imports", "autoload"), [("torch", "1"), ("symheap.pytorch", "1"), ("symheap.pytorch", "0")]
)
def test_one_import_registers_everything_without_loading_the_compiler(imports, autoload):
    facts = "torch.distributed.Backend.SYMHEAP, torch.ops.symheap.all_reduce"
    program = f"import {imports}, sys, torch; print({facts}, 'torch._dynamo' in sys.modules)"
    printed = run("-c", program, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload)
    assert printed.split() == ["symheap", "symheap.all_reduce", "False"]
