"""The back end as PyTorch sees it. It is in Python, so that one wheel serves every release."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from datetime import timedelta
from itertools import chain
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .._bootstrap import Description
from .._communicator import Communicator
from .._errors import ClosedError, Error, InvalidArgumentError, UnsupportedError
from .._jobs import Jobs
from ._batches import Batch, held, start_held
from ._collectives import Collectives
from ._device_group import DeviceGroup, Membership
from ._lanes import Progress
from ._work import ENDED, Work, seconds_of

# One of PyTorch's structs, such as `AllreduceOptions`.
Options = Any
Lists = list[list[Tensor]]

_JOBS = Jobs()
_latest_world: WeakSet[dist.ProcessGroup] = WeakSet()


def _jobs_of(world: dist.ProcessGroup) -> Jobs:
    """PyTorch 2.6 tells no back end that a world is destroyed, so its jobs end with the next."""
    if world not in _latest_world:
        _JOBS.abandon_all()
        _latest_world.clear()
        _latest_world.add(world)
    return _JOBS


def _only(items: list[Tensor]) -> Tensor:
    """The lists are from a time when a process drove several GPUs."""
    if len(items) != 1:
        raise InvalidArgumentError("tensors", f"the call takes one, and not {len(items)}")
    return items[0]


class SymheapGroup(dist.ProcessGroup):
    """Its own type of device is CUDA where there is a GPU, and otherwise the CPU."""

    def __init__(self, description: Description, options: object) -> None:
        rank, size = description.group_rank, description.group_size
        super().__init__(rank, size)
        ranks = list(description.global_ranks_in_group)
        if ranks != sorted(ranks):
            raise UnsupportedError(f"a group's ranks must ascend, and {ranks} do not")
        # The world is the one group that is given no ranks.
        jobs = _jobs_of(dist.group.WORLD if ranks else self)
        self._members = Membership(
            description.group_id, description.store, ranks or list(range(size)), rank
        )
        self._name, self._description = self._members.name, "undefined"
        # A program that was written for NCCL may pass that back end's options.
        given = options if isinstance(options, Mapping) else {}
        self._options = {"timeout": description.timeout.total_seconds(), **given}
        self._device_type = "cuda" if torch.cuda.is_available() else "cpu"
        own = DeviceGroup(jobs, self._members, self._device_type, self._options)
        self._by_device = {self._device_type: own}
        self._coalesced: list[Progress] | None = None
        # A longer timeout holds for the whole job, so one that nobody chose must not replace it.
        if ranks and description.timeout != dist.constants.default_pg_timeout:
            self.set_timeout(description.timeout)

    @property
    def communicator(self) -> Communicator:
        return self._group_on(self._device_type).collectives.communicator

    def _group_for(self, tensor: Tensor) -> DeviceGroup:
        return self._group_on("cuda" if tensor.is_cuda else tensor.device.type)

    def _group_on(self, device_type: str) -> DeviceGroup:
        if group := self._by_device.get(device_type):
            return group
        if not self._by_device:
            raise ClosedError("group", "it has been destroyed")
        if device_type != "cpu":
            raise InvalidArgumentError("tensors", f"they are on {device_type}")
        # Few programs with a GPU need the simulator, so it starts only now, over this group alone.
        group = DeviceGroup(Jobs(), self._members, device_type, self._options)
        return self._by_device.setdefault(device_type, group)

    def _run(
        self,
        opts: Options,
        outputs: list[Tensor],
        inputs: Iterable[Tensor],
        call: Callable[[Collectives], None],
    ) -> Work:
        tensors = [*outputs, *inputs]
        if not tensors:
            raise InvalidArgumentError("tensors", "there are none")
        channel = self._group_for(tensors[0]).collectives
        if held:
            start_held()
        # Before PyTorch 2.8 most options do not say.
        if not getattr(opts, "asyncOp", True):
            channel.lane.make_way()
            call(channel.calls)
            return ENDED
        channel.lane.admit(tensors)
        return self._work(channel.lane.start(lambda: call(channel.calls)), outputs)

    def _work(self, progress: Progress, results: list[Tensor], *, is_barrier: bool = False) -> Work:
        work = Work([progress], results, is_barrier=is_barrier)
        if self._coalesced is None:
            work.keep_until_waited_for()
        else:
            self._coalesced.append(progress)
        return work

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Options = None) -> Work:
        op = (opts or c10d.AllreduceOptions()).reduceOp
        return self._run(opts, tensors, (), lambda calls: calls.all_reduce(tensors, op))

    def reduce(self, tensors: list[Tensor], opts: Options = None) -> Work:
        opts, tensor = opts or c10d.ReduceOptions(), _only(tensors)
        root, op = opts.rootRank, opts.reduceOp
        return self._run(opts, tensors, (), lambda calls: calls.reduce(tensor, tensor, root, op))

    def broadcast(self, tensors: list[Tensor], opts: Options = None) -> Work:
        tensor, root = _only(tensors), (opts or c10d.BroadcastOptions()).rootRank
        return self._run(opts, tensors, (), lambda calls: calls.broadcast(tensor, root))

    def allgather(self, lists: Lists, inputs: list[Tensor], opts: Options = None) -> Work:
        outputs = list(chain(*lists))
        return self._run(opts, outputs, inputs, lambda calls: calls.all_gather_lists(lists, inputs))

    def allgather_coalesced(
        self, by_rank: Lists, inputs: list[Tensor], opts: Options = None
    ) -> Work:
        if any(len(outputs) != len(inputs) for outputs in by_rank):
            raise InvalidArgumentError("tensors", "each rank's list needs one for each input")
        return self.allgather(list(map(list, zip(*by_rank, strict=True))), inputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Options = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Options = None
    ) -> Work:
        return self._run(opts, outputs, inputs, lambda calls: calls.all_gather(outputs, inputs))

    def reduce_scatter(self, outputs: list[Tensor], lists: Lists, opts: Options = None) -> Work:
        op = (opts or c10d.ReduceScatterOptions()).reduceOp
        return self._run(
            opts,
            outputs,
            chain(*lists),
            lambda calls: calls.reduce_scatter_lists(outputs, lists, op),
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Options = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Options = None
    ) -> Work:
        op = (opts or c10d.ReduceScatterOptions()).reduceOp
        return self._run(
            opts, outputs, inputs, lambda calls: calls.reduce_scatter(outputs, inputs, op)
        )

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Options = None) -> Work:
        return self._run(
            opts, outputs, inputs, lambda calls: calls.all_to_all_lists(outputs, inputs)
        )

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: Iterable[int],
        input_rows: Iterable[int],
        opts: Options = None,
    ) -> Work:
        rows = [list(map(int, own)) for own in (output_rows, input_rows)]
        return self._run(
            opts, [output], [input], lambda calls: calls.all_to_all(output, input, *rows)
        )

    def gather(self, lists: Lists, inputs: list[Tensor], opts: Options = None) -> Work:
        outputs, input = list(chain(*lists)), _only(inputs)
        root = (opts or c10d.GatherOptions()).rootRank
        return self._run(opts, outputs, inputs, lambda calls: calls.gather(outputs, input, root))

    def gather_single(self, output: Tensor, input: Tensor, opts: Options = None) -> Work:
        root = (opts or c10d.GatherOptions()).rootRank
        return self._run(
            opts, [output], [input], lambda calls: calls.gather_into(output, input, root)
        )

    def scatter(self, outputs: list[Tensor], lists: Lists, opts: Options = None) -> Work:
        output, inputs = _only(outputs), list(chain(*lists))
        root = (opts or c10d.ScatterOptions()).rootRank
        return self._run(opts, outputs, inputs, lambda calls: calls.scatter(output, inputs, root))

    def barrier(self, opts: Options = None) -> Work:
        start_held()
        channel, seconds = (
            self._group_on(self._device_type).collectives,
            seconds_of(getattr(opts, "timeout", None)),
        )

        def call() -> None:
            with channel.communicator.timeout(seconds) if seconds else nullcontext():
                channel.calls.barrier()

        channel.lane.admit(())
        return self._work(channel.lane.start(call), [], is_barrier=True)

    def send(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Work:
        """As under NCCL, tags are ignored: sends and receives match in their order."""
        return self._transfer(_only(tensors), peer, is_send=True)

    def recv(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Work:
        return self._transfer(_only(tensors), peer, is_send=False)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        raise UnsupportedError("as under NCCL, a receive must name its source")

    def _transfer(self, tensor: Tensor, peer: int, *, is_send: bool) -> Work:
        if not 0 <= peer < self.size():
            raise InvalidArgumentError("peer", f"{peer} is not one of the {self.size()} ranks")
        channel = self._group_for(tensor).transfers
        batch = Batch.of(channel.lane, channel.calls)
        batch.add(tensor, peer, is_send=is_send)
        return self._work(batch, [tensor])

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        parts, self._coalesced = self._coalesced or [], None
        start_held()
        return Work(parts, [])

    def set_timeout(self, timeout: timedelta) -> None:
        self._options["timeout"] = timeout.total_seconds()
        for group in self._by_device.values():
            group.set_timeout(timeout.total_seconds())

    def abort(self) -> None:
        while self._by_device:
            self._by_device.popitem()[1].abort()

    def shutdown(self) -> None:
        # They would fail if the job has, and that must not keep it from being closed.
        with suppress(Error):
            start_held()
        while self._by_device:
            self._by_device.popitem()[1].close()

    # The names in other releases of PyTorch.
    allreduce = allreduce_coalesced
    alltoall_base = all_to_all_single
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    # PyTorch asks the rest of a group's C++ back end, in whose place this group answers.
    supports_coalescing = True
    supports_splitting = False

    def _get_backend(self, device: torch.device) -> SymheapGroup:
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        """Objects travel on this. While PyTorch creates the group, any means a C++ back end."""
        is_created = self in dist.distributed_c10d._world.pg_map
        return [torch.device(self._device_type)] if is_created else []

    def getBackendName(self) -> str:
        return "symheap"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
