"""Runs the tests of torch.distributed that ship in PyTorch's package, on WORLD_SIZE CPU ranks.

The arguments are unittest's. Cases that ask for a GPU or for another back end skip themselves.
"""

import multiprocessing
import os
import re
import tempfile
import unittest

folder = tempfile.TemporaryDirectory()
os.environ |= {"BACKEND": "symheap", "CUDA_VISIBLE_DEVICES": "", "TEMP_DIR": folder.name}
os.mkdir(f"{folder.name}/barrier")

import torch._dynamo  # noqa: E402, F401 (each rank would import it for itself)
from torch.testing._internal.common_distributed import DistTestCases  # noqa: E402

for feature in ["ddp", "subgroup", "plugin"]:
    DistTestCases.backend_feature[feature].add("symheap")
DistTestCases.skip_collective["sendrecv anysource"].add("symheap")

from torch.testing._internal.distributed import distributed_test  # noqa: E402

#: The reasons for which cases with CPU tensors are kept for other back ends. They run here too.
OVERRULED = "Only MPI supports|GLOO Batch Send Recv|get_future is only|supports timeouts|'gloo'"
#: Among those, the cases that cannot: they branch on a back end's name, or call gloo's own barrier,
#: or need a fixed port.
FOREIGN = "accumulate_gradients_no_sync|monitored_barrier|barrier_timeout_global"


class Symheap(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)


for name in unittest.defaultTestLoader.getTestCaseNames(Symheap):
    case = getattr(Symheap, name)
    reason = getattr(case, "__unittest_skip_why__", "")
    if re.search(OVERRULED, reason) and not re.search(FOREIGN, name):
        case.__unittest_skip__ = False

result = unittest.main(verbosity=2, exit=False).result
if not result.wasSuccessful() or result.testsRun == len(result.skipped):
    raise SystemExit("FAIL: a case has failed, or none has run")
