"""torch.distributed's collectives in terms of a communicator's, on the current stream."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .. import _native
from .._communicator import Communicator
from .._errors import InvalidArgumentError
from ._tensors import check_size, check_type, dense, flat, numbers, raw, terms, write, written

Addressed = Sequence[tuple[Tensor, int]]


class Collectives:
    """As in PyTorch, outputs come before inputs, and shapes matter only by their sizes."""

    def __init__(self, communicator: Communicator) -> None:
        self._calls = _native.Collectives(communicator._native, marks_writes=False)
        self._rank, self._size = communicator.rank, communicator.world_size

    def all_reduce(self, tensors: list[Tensor], op: ReduceOp) -> None:
        for tensor in tensors:
            # Without `written`, whose generator would slow the most usual call.
            values = dense(tensor)
            own, name = terms(values, op)
            self._calls.all_reduce(own, numbers(values), name)
            write(tensor, values)

    def reduce(self, output: Tensor, input: Tensor, root: int, op: ReduceOp) -> None:
        own, name = terms(flat(dense(input)), op)
        if root != self._rank:
            self._calls.reduce(own, own, root, name)
            return
        check_type(output, input)
        with written(output) as values:
            self._calls.reduce(own, numbers(flat(values)), root, name)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        if root == self._rank:
            self._calls.broadcast(raw(dense(tensor)), root)
            return
        with written(tensor) as values:
            self._calls.broadcast(raw(values), root)

    def all_gather(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        for output, input in zip(outputs, inputs, strict=True):
            check_type(output, input)
            check_size(output, input.numel() * self._size)
            with written(output) as values:
                self._calls.all_gather(raw(dense(input)), raw(values))

    def all_gather_lists(self, lists: list[list[Tensor]], inputs: list[Tensor]) -> None:
        for outputs, input in zip(lists, inputs, strict=True):
            if self._are_even(outputs, input):
                gathered = input.new_empty((self._size, input.numel()))
                self.all_gather([gathered], [input])
                for output, values in zip(outputs, gathered, strict=True):
                    write(output, values)
            else:
                self._keep(outputs[self._rank], input)
                for root, output in enumerate(outputs):
                    self.broadcast(output, root)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[Tensor], op: ReduceOp) -> None:
        for output, input in zip(outputs, inputs, strict=True):
            check_type(output, input)
            check_size(input, output.numel() * self._size)
            own, name = terms(flat(dense(input)), op)
            with written(output) as values:
                self._calls.reduce_scatter(own, numbers(flat(values)), name)

    def reduce_scatter_lists(
        self, outputs: list[Tensor], lists: list[list[Tensor]], op: ReduceOp
    ) -> None:
        for output, inputs in zip(outputs, lists, strict=True):
            if self._are_even(inputs, output):
                joined = torch.cat([flat(dense(input).detach()) for input in inputs])
                self.reduce_scatter([output], [joined], op)
            else:
                for root, input in enumerate(inputs):
                    self.reduce(output, input, root, op)

    def all_to_all(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int]
    ) -> None:
        check_type(output, input)
        received, sent = self._bytes_of(output, output_rows), self._bytes_of(input, input_rows)
        splits = (sent, received) if output_rows or input_rows else ()
        with written(output) as values:
            self._calls.all_to_all(raw(dense(input)), raw(values), *splits)

    def all_to_all_lists(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        like = [*outputs, *inputs][0]
        self._check_list(outputs, like)
        self._check_list(inputs, like)
        self._keep(outputs[self._rank], inputs[self._rank])
        self.transfer(self._for_others(inputs), self._for_others(outputs))

    def gather(self, outputs: list[Tensor], input: Tensor, root: int) -> None:
        """Only the root has outputs."""
        if root != self._rank:
            self.transfer([(input, root)], [])
            return
        self._check_list(outputs, input)
        self._keep(outputs[root], input)
        self.transfer([], self._for_others(outputs))

    def gather_into(self, output: Tensor, input: Tensor, root: int) -> None:
        """Only the root's output matters."""
        if root != self._rank:
            self.gather([], input, root)
            return
        check_size(output, input.numel() * self._size)
        with written(output) as values:
            self.gather(list(flat(values).view(self._size, input.numel())), input, root)

    def scatter(self, output: Tensor, inputs: list[Tensor], root: int) -> None:
        """Only the root has inputs."""
        if root != self._rank:
            self.transfer([], [(output, root)])
            return
        self._check_list(inputs, output)
        self._keep(output, inputs[root])
        self.transfer(self._for_others(inputs), [])

    def transfer(self, sends: Addressed, recvs: Addressed) -> None:
        with ExitStack() as outputs:
            self._calls.transfer(
                [(raw(dense(tensor)), peer) for tensor, peer in sends],
                [(raw(outputs.enter_context(written(tensor))), peer) for tensor, peer in recvs],
            )

    def barrier(self) -> None:
        self._calls.barrier()

    @staticmethod
    def _keep(output: Tensor, input: Tensor) -> None:
        """A rank's part for itself. Unlike a send, this allows the two to be one."""
        check_size(output, input.numel())
        write(output, dense(input).detach())

    def _for_others(self, tensors: list[Tensor]) -> Addressed:
        return [(tensor, rank) for rank, tensor in enumerate(tensors) if rank != self._rank]

    def _check_list(self, tensors: list[Tensor], like: Tensor) -> None:
        if len(tensors) != self._size:
            reason = f"each list must have one for each of the {self._size} ranks"
            raise InvalidArgumentError("tensors", reason)
        for tensor in tensors:
            check_type(tensor, like)

    def _are_even(self, tensors: list[Tensor], own: Tensor) -> bool:
        """Checks a list with a tensor for each rank, and says whether all have one size."""
        self._check_list(tensors, own)
        check_size(tensors[self._rank], own.numel())
        return all(tensor.numel() == own.numel() for tensor in tensors)

    def _bytes_of(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """Each rank's part. Without `rows` they are equal."""
        length = tensor.shape[0] if tensor.dim() > 0 else 1
        parts = rows or [length // self._size] * self._size
        if len(parts) != self._size or sum(parts) != length:
            reason = f"{parts} does not divide {length} rows among {self._size} ranks"
            raise InvalidArgumentError("split sizes", reason)
        return [part * (tensor.nbytes // max(length, 1)) for part in parts]
