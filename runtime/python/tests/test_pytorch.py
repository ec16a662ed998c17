import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.skipif(
    not importlib.util.find_spec("torch"), reason="NOT RUN: PyTorch is not installed"
)
@pytest.mark.parametrize(
    "words",
    [
        ["../examples/transformer_block.py"],
        ["under_torchrun.py", "collectives"],
        ["under_torchrun.py", "skipping"],
    ],
)
def test_on_cpu_tensors_under_torchrun(words):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
    ]
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    ended = subprocess.run(
        [*launch, "--nproc-per-node", "2", *words], cwd=HERE, env=settings, timeout=300
    )
    assert ended.returncode == 0
