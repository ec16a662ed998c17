"""An engine's all-reduces on one of its groups. The engine keeps whatever symheap cannot take."""

import logging
import os
import threading
import time
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _tracing
from .._bootstrap import ProcessGroup
from .._communicator import Communicator
from .._errors import Error, HangError
from .._init import init
from .._jobs import Job, Jobs, options_from_environment

#: NCCL's under PyTorch. One rank can be minutes ahead while another loads weights or compiles.
_TIMEOUT = 600
_CHECK_SECONDS = 0.05
_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_JOBS = Jobs()
_LOG = logging.getLogger("symheap")


class Reducer:
    def __init__(self, job: Job, communicator: Communicator, device: torch.device) -> None:
        """Use `start`."""
        self._job, self.communicator, self._device = job, communicator, device
        self._has_warned = False
        if communicator is job.world:
            threading.Thread(target=self._exit_on_verdict, name="symheap", daemon=True).start()

    @staticmethod
    def start(
        group: ProcessGroup, device: torch.device, *, deterministic: bool = False
    ) -> "Reducer | None":
        """Collective. If it fails, it does so on all members, and warns."""

        def start_job() -> Communicator:
            options: dict[str, Any] = {"timeout": _TIMEOUT, **options_from_environment()}
            return init(
                group,
                backend="cuda" if device.type == "cuda" else "sim",
                device=device.index,
                deterministic=deterministic,
                **options,
            )

        try:
            return Reducer(*_JOBS.join(dist.get_process_group_ranks(group), start_job), device)
        except Error as error:
            _LOG.warning("symheap cannot start, so the engine keeps its own all-reduce: %s", error)
            return None

    def takes(self, *tensors: Tensor) -> bool:
        """Whether these can be one call's operands. Their sizes do not matter, so it compiles."""
        first = tensors[0]
        for tensor in tensors:
            is_usual = tensor.dtype in _TYPES and tensor.dtype == first.dtype
            if not (is_usual and tensor.device == self._device and tensor.is_contiguous()):
                self.decline("its tensors are not contiguous floats of one type on this device")
                return False
        return True

    def decline(self, reason: object) -> None:
        if not (_tracing.is_on() or self._has_warned):
            self._has_warned = True
            _LOG.warning("symheap leaves a call to the engine, and says so only once: %s", reason)

    def all_reduce(self, input: Tensor) -> Tensor:
        return self.communicator.all_reduce(input, torch.empty_like(input))

    def close(self) -> None:
        """Engines also shut down after a failure, which must then not be reported twice."""
        with suppress(Error):
            if self.communicator is self._job.world:
                _JOBS.end(self._job, waits=True)
            else:
                self.communicator.close()

    def _exit_on_verdict(self) -> None:
        """An engine that only replays graphs makes no call that could raise, and would serve on."""
        with suppress(Error):
            try:
                while True:
                    self.communicator.check()
                    time.sleep(_CHECK_SECONDS)
            except HangError as error:
                _LOG.critical("symheap ends this process, whose sums are undefined: %s", error)
                os._exit(1)
