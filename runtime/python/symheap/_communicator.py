"""The collectives."""

from __future__ import annotations

import atexit
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, SupportsIndex
from weakref import WeakSet

from . import _native, _tracing
from ._arguments import listed
from ._epilogue import Epilogue
from ._errors import ClosedError, InvalidArgumentError, UnsupportedError
from ._frameworks import Dtype, Shape, Splits, Stream, Tensor, importer, type_code
from ._session import SessionBuffer


@dataclass(frozen=True)
class Support:
    """True if a call would work. `detail` is then its plan, and otherwise the reason."""

    is_supported: bool
    detail: str

    def __bool__(self) -> bool:
        return self.is_supported


_allocators: list[Any] = []


class Communicator:
    """Runs collectives over some ranks, which must all make the same calls in the same order.

    On a GPU a call only queues work, on PyTorch's current stream unless `stream` names another
    that stays alive, and can be captured in a graph. A hang is raised by `synchronize`, `check` or
    a later call. On the simulator a call has ended when it returns. Tensors must be contiguous.

    An `op` is "sum", "prod", "min", "max" or "avg". A `root` or `peer` is a rank of this
    communicator. Garbage collection frees nothing that peers use; `close` does.
    """

    def __init__(self, native: _native.Communicator) -> None:
        """Use `symheap.init`, `split` or `subgroup`."""
        self._native = native
        self._calls = _native.Collectives(native, marks_writes=True)
        self._children: list[Communicator] = []
        self._registered: dict[int, Tensor] = {}
        self._session_buffers: WeakSet[_native.SessionBuffer] = WeakSet()
        #: This rank's number here; the members' numbers in the whole job; "hardware", "emulated"
        #: or "unavailable".
        self.rank, self.members, self.multicast = native.place()
        self.world_size = len(self.members)
        self.backend = "sim" if native.job.gpu is None else "cuda"
        #: What `torch.ops.symheap` knows it by.
        self.name = _tracing.enrol(self, self.world_size)
        if native.is_world:
            _open_worlds.add(self)

    def all_reduce(
        self,
        input: Tensor,
        output: Tensor | None = None,
        *,
        op: str = "sum",
        epilogue: Epilogue | None = None,
        method: str = "auto",
        fp32_acc: bool = True,
        pdl: bool = False,
        complete_late: bool = False,
        stream: Stream | None = None,
    ) -> Tensor:
        """Reduces `input` over all members, and returns `output`.

        That is by default the input itself, or with an epilogue, its residual.
        """
        calls = _tracing.Calls(self.name) if _tracing.is_on() else self._calls
        return calls.all_reduce(
            input, output, op, stream, epilogue, method, fp32_acc, pdl, complete_late
        )

    def all_gather(self, input: Tensor, output: Tensor, *, stream: Stream | None = None) -> Tensor:
        """Fills `output` with every member's `input`, in rank order along the first axis."""
        calls = _tracing.Calls(self.name) if _tracing.is_on() else self._calls
        calls.all_gather(input, output, stream)
        return output

    def reduce_scatter(
        self, input: Tensor, output: Tensor, *, op: str = "sum", stream: Stream | None = None
    ) -> Tensor:
        """Fills `output` with this rank's slice, along the first axis, of the reduced `input`."""
        calls = _tracing.Calls(self.name) if _tracing.is_on() else self._calls
        calls.reduce_scatter(input, output, op, stream)
        return output

    def reduce(
        self,
        input: Tensor,
        output: Tensor,
        root: int,
        *,
        op: str = "sum",
        stream: Stream | None = None,
    ) -> Tensor:
        """Reduces `input` into the root's `output`, which may be `input`. No other is written."""
        calls = _tracing.Calls(self.name) if _tracing.is_on() else self._calls
        calls.reduce(input, output, root, op, stream)
        return output

    def broadcast(self, tensor: Tensor, root: int, *, stream: Stream | None = None) -> Tensor:
        """Gives every member's `tensor` the values of the root's."""
        calls = _tracing.Calls(self.name) if _tracing.is_on() else self._calls
        calls.broadcast(tensor, root, stream)
        return tensor

    def all_to_all(
        self,
        input: Tensor,
        output: Tensor,
        *,
        input_splits: Splits | None = None,
        output_splits: Splits | None = None,
        stream: Stream | None = None,
    ) -> Tensor:
        """Sends part j of rank i's `input` to part i of rank j's `output`, along the first axis.

        The splits give each part's rows, and by default the parts are equal. Splits in an int64
        tensor on this device are read when the call runs, so a graph can replay with new ones.
        """
        calls = _tracing.Calls(self.name) if _tracing.is_on() else self._calls
        calls.all_to_all(input, output, input_splits, output_splits, stream)
        return output

    def send(self, tensor: Tensor, peer: int, *, stream: Stream | None = None) -> None:
        """Involves only this rank and `peer`, and ends when that has received the tensor."""
        self._calls.transfer([(tensor, peer)], (), stream)

    def recv(self, tensor: Tensor, peer: int, *, stream: Stream | None = None) -> Tensor:
        """Fills `tensor` with the next that `peer` sends."""
        self._calls.transfer((), [(tensor, peer)], stream)
        return tensor

    def transfer(
        self,
        *,
        sends: Sequence[tuple[Tensor, int]] = (),
        recvs: Sequence[tuple[Tensor, int]] = (),
        stream: Stream | None = None,
    ) -> None:
        """Sends and receives that progress together, as a ring needs. Each is (tensor, peer)."""
        self._calls.transfer(sends, recvs, stream)

    def barrier(self, *, flat: bool = False, stream: Stream | None = None) -> None:
        """No member's stream goes on before all have come here."""
        self._calls.barrier(flat, stream)

    def split(self, color: SupportsIndex) -> Communicator:
        """A communicator over the members that pass the same `color`. Collective."""
        self._children.append(Communicator(self._native.split(color)))
        return self._children[-1]

    def subgroup(self, members: Iterable[int]) -> Communicator:
        """A communicator over these ranks of this one, which ascend. Only they make the call."""
        self._children.append(Communicator(self._native.subgroup(listed(members, "members"))))
        return self._children[-1]

    def empty(self, shape: Shape, dtype: Dtype) -> Tensor:
        """A symmetric tensor, of the framework that `dtype` belongs to. Collective.

        Collectives use it without a copy, so all ranks must pass the same part of it.
        """
        return importer(dtype)(self._native.empty(shape, type_code(dtype)))

    def free(self, tensor: Tensor) -> None:
        """Returns a tensor from `empty` to the heap. Collective.

        Its values are undefined then, and calls refuse it and its views.
        """
        self._native.free(tensor)

    def register(self, tensor: Tensor) -> bool:
        """Lets peers map an ordinary tensor, so that calls here need not copy it. Collective.

        All ranks must then pass the same part of it, and must not resize it. It is kept until
        `unregister` or `close`. False, on all ranks, if one's memory cannot be shared.
        """
        address = self._native.register(tensor)
        if address is not None:
            self._registered[address] = tensor
        return address is not None

    def unregister(self, tensor: Tensor) -> None:
        """Undoes a `register` that gave True. Collective."""
        address = next((at for at, own in self._registered.items() if own is tensor), None)
        if address is None:
            raise InvalidArgumentError("tensor", "it is not registered with this communicator")
        self._native.unregister(address)
        del self._registered[address]

    def memory_pool(self, max_bytes: int = 128 << 20) -> Any:  # noqa: ANN401
        """A `torch.cuda.MemPool` in the heap, whose tensors all-reduce need not copy. Collective.

        Ranks may allocate from it as they please, but an operand that is in the pool on one rank
        must be there on all. A process has one pool, which lasts until its job is closed.
        """
        if self.backend != "cuda":
            raise UnsupportedError("PyTorch has memory pools only on a GPU")
        import torch

        self._native.open_pool(max_bytes)
        functions = "symheap_pool_alloc", "symheap_pool_free"
        # The pool does not keep its allocator alive in all releases.
        _allocators.append(torch.cuda.CUDAPluggableAllocator(_native.__file__, *functions))
        return torch.cuda.MemPool(_allocators[-1].allocator())

    def own_tokens(self, tokens: int) -> range:
        """This rank's rows of a sharded residual that has so many."""
        each = -(-tokens // self.world_size)
        return range(tokens)[self.rank * each :][:each]

    def supports(
        self,
        input: Tensor,
        output: Tensor | None = None,
        *,
        op: str = "sum",
        epilogue: Epilogue | None = None,
        method: str = "auto",
        fp32_acc: bool = True,
    ) -> Support:
        """Whether that all-reduce would work. Local, and the same on all members."""
        try:
            plan = self._native.plan((input, output, epilogue, (op, method, fp32_acc)))
            return Support(True, plan)
        except ClosedError:
            raise
        except (InvalidArgumentError, UnsupportedError) as error:
            return Support(False, str(error))

    def prepare(
        self,
        input: Tensor,
        output: Tensor | None = None,
        *,
        op: str = "sum",
        epilogue: Epilogue | None = None,
        method: str = "auto",
        fp32_acc: bool = True,
    ) -> None:
        """Compiles that all-reduce's kernel, which its first use would otherwise. Collective."""
        self._native.prepare((input, output, epilogue, (op, method, fp32_acc)))

    def prepare_collectives(self, dtypes: Iterable[Dtype] = ()) -> None:
        """The same for the barrier, all-gather, and reduce-scatter of `dtypes`."""
        self._native.prepare_collectives([type_code(dtype) for dtype in listed(dtypes, "dtypes")])

    def session_bytes(self, slice_bytes: Iterable[int]) -> int:
        """The room for gathers whose inputs, and reduce-scatters whose outputs, are this large."""
        return _native.session_bytes(self.world_size, listed(slice_bytes, "slice_bytes"))

    def session_buffer(
        self, max_bytes: int, max_calls: int, *, overlap_from: int | None = None
    ) -> SessionBuffer:
        """Memory for sessions. Collective. Calls from `overlap_from` bytes overlap compute."""
        native = _native.SessionBuffer(self._native, max_bytes, max_calls, overlap_from)
        self._session_buffers.add(native)
        return SessionBuffer(native, self.world_size)

    def synchronize(self, stream: Stream | None = None) -> None:
        """Waits for the stream, and raises `HangError` if a call gave up."""
        self._native.synchronize(stream)

    @contextmanager
    def timeout(self, seconds: float) -> Iterator[None]:
        """Another timeout for the calls inside the block, for a checkpoint say. Local.

        A longer one also makes other ranks wait that long for this one, so it is enough that the
        rank which will be late asks for it.
        """
        with closing(self._native.timeout(seconds)):
            yield

    def check(self) -> None:
        """Raises the failure that has ended this communicator, if any. It does not wait."""
        self._native.check()

    def dump_state(self) -> dict[str, Any]:
        """This rank's flight recorder. Another thread may call it during a hang."""
        state: dict[str, Any] = json.loads(self._native.dump_state())
        return state

    def abort(self) -> None:
        """Makes this rank's kernels stop waiting, and fails all further calls. Local.

        That holds for the communicators that were split from this one too.
        """
        self._native.abort()

    def close(self) -> None:
        """Frees the workspace; for the communicator from `init`, ends the whole job. Collective.

        The heap is not freed while any rank has a tensor in it. In a signal handler that has
        interrupted a wait, it only aborts.
        """
        if _native.is_in_signal_handler():
            self._abandon()
        elif self._native.is_world:
            try:
                self._unregister_all()
                self._native.job.close()
            finally:
                self._abandon()
        else:
            self._unregister_all()
            self._native.close(True)

    def _unregister_all(self) -> None:
        for tensor in list(self._registered.values()):
            self.unregister(tensor)

    def _abandon(self) -> None:
        """Lets go of all that this communicator and its splits hold, and waits for no rank."""
        if _native.is_in_signal_handler():
            # The interrupted call is still using all that.
            with suppress(ClosedError):
                self.abort()
            return
        self._forget()
        if self._native.is_world:
            self._native.job.abandon()
            _open_worlds.discard(self)

    def _forget(self) -> None:
        self._native.close(False)
        _still_mapped.extend(self._registered.values())
        self._registered.clear()
        for buffer in self._session_buffers:
            buffer.forget()
        for child in self._children:
            child._forget()

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """After an exception the other ranks may never come, so it waits for none."""
        if kind is None:
            self.close()
        else:
            self._abandon()


_open_worlds: set[Communicator] = set()
#: Registered tensors of communicators that were abandoned. Peers may yet write to them.
_still_mapped: list[Tensor] = []


@atexit.register
def _abandon_open_worlds() -> None:
    """A watchdog reads memory that CUDA unmaps at exit.

    This is registered on import so that it runs after the program's handlers, which may make calls.
    """
    for world in list(_open_worlds):
        world._abandon()
