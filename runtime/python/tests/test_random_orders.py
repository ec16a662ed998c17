"""Random orders of calls and garbage collection never crash, and never touch another tensor.

The seed is fixed. `SYMHEAP_TEST_ORDERS=1000` tries that many orders, with a new seed.
"""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from ranks import MemoryStore, start

import symheap

RANKS = range(2)
ORDERS = os.environ.get("SYMHEAP_TEST_ORDERS")
picks = st.integers(0, 7)
ranks = st.sampled_from(RANKS)


@dataclass(eq=False)
class Held:
    """An object on each rank, and what the test knows of it."""

    on: list
    #: The communicator that made it.
    owner: "Held | None" = None
    is_open: bool = True
    #: Of a communicator, its number of members; of a tensor, its value on all ranks.
    size: int = len(RANKS)
    value: float = 0
    #: Of a session buffer, the generators that are inside its session.
    generators: list = field(default_factory=list)


def inside_session(buffer):
    with buffer.session() as session:
        while True:
            yield session


def pick(items, number):
    return items[number % len(items)]


class Job(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool, store = ThreadPoolExecutor(len(RANKS)), MemoryStore()
        self.world = Held(self.each(lambda rank: start(store, rank, len(RANKS), timeout=20)))
        self.communicators, self.tensors, self.freed, self.buffers = [self.world], [], [], []
        # What only the other rank has let go of.
        self.half_dropped_tensors, self.half_dropped = [], []
        self.values = 0

    def each(self, call):
        return list(self.pool.map(call, RANKS))

    def each_on(self, communicator, call):
        """Gives None if the communicator is closed, which the call must say."""
        if communicator.is_open:
            return self.each(call)
        for rank in RANKS:
            with pytest.raises(symheap.ClosedError):
                call(rank)
        return None

    def each_refuses(self, call):
        for rank in RANKS:
            with pytest.raises(symheap.InvalidArgumentError):
                call(rank)

    def fill(self, tensor):
        self.values += 1
        tensor.value = self.values
        for own in tensor.on:
            own[:] = tensor.value

    @rule(which=picks, count=st.sampled_from([0, 4, 64, 1000]))
    def allocate(self, which, count):
        owner = pick(self.communicators, which)
        if made := self.each_on(owner, lambda rank: owner.on[rank].empty(count, np.float32)):
            self.tensors.append(Held(made, owner))
            self.fill(self.tensors[-1])

    @precondition(lambda self: self.tensors)
    @rule(which=picks, by_view=st.booleans())
    def free(self, which, by_view):
        tensor = pick(self.tensors, which)
        owner, given = tensor.owner, [own[:] if by_view else own for own in tensor.on]
        if self.each_on(owner, lambda rank: owner.on[rank].free(given[rank])):
            self.tensors.remove(tensor)
            self.freed.append(Held(given))

    @precondition(lambda self: self.freed)
    @rule(which=picks, call=st.sampled_from(["free", "all_reduce"]))
    def use_a_freed_tensor(self, which, call):
        tensor = pick(self.freed, which)
        self.each_refuses(lambda rank: getattr(self.world.on[rank], call)(tensor.on[rank]))

    @precondition(lambda self: self.tensors)
    @rule(which=picks)
    def reduce(self, which):
        tensor = pick(self.tensors, which)
        owner = tensor.owner
        if self.each_on(
            owner, lambda rank: owner.on[rank].all_reduce(tensor.on[rank], method="two_shot")
        ):
            tensor.value *= owner.size

    @precondition(lambda self: sum(own.is_open for own in self.communicators) < 4)
    @rule(which=picks, is_apart=st.booleans())
    def split(self, which, is_apart):
        parent = pick(self.communicators, which)
        if made := self.each_on(parent, lambda rank: parent.on[rank].split(rank * is_apart)):
            self.communicators.append(Held(made, parent, size=1 if is_apart else parent.size))

    @precondition(lambda self: len(self.communicators) > 1)
    @rule(which=picks)
    def close_a_split(self, which):
        split = pick(self.communicators[1:], which)
        self.each(lambda rank: split.on[rank].close())
        split.is_open = False

    @precondition(lambda self: self.values > 3)
    @rule(by_exception=st.booleans())
    def end_the_job(self, by_exception):
        kind = KeyError if by_exception else None
        self.each(lambda rank: self.world.on[rank].__exit__(kind, None, None))
        for communicator in self.communicators + [own.owner for own in self.tensors + self.buffers]:
            communicator.is_open = False

    @rule(which=picks, overlap_from=st.sampled_from([None, 0]))
    def make_a_session_buffer(self, which, overlap_from):
        owner = pick(self.communicators, which)
        if made := self.each_on(
            owner,
            lambda rank: owner.on[rank].session_buffer(1 << 15, 64, overlap_from=overlap_from),
        ):
            self.buffers.append(Held(made, owner))

    @precondition(lambda self: self.buffers)
    @rule(which=picks, is_waited_for=st.booleans())
    def gather_in_a_session(self, which, is_waited_for):
        buffer = pick(self.buffers, which)
        generators = buffer.generators or [inside_session(own) for own in buffer.on]

        def gather(rank):
            pending = next(generators[rank]).all_gather(np.full(8, -1, np.float32))
            return pending.wait() if is_waited_for else None

        if results := self.each_on(buffer.owner, gather):
            buffer.generators = generators
            assert not is_waited_for or all((own == -1).all() for own in results)

    @precondition(lambda self: any(own.generators for own in self.buffers))
    @rule(which=picks, how=st.sampled_from(["break", "exception", "garbage"]))
    def leave_a_session(self, which, how):
        buffer = pick([own for own in self.buffers if own.generators], which)
        generators, buffer.generators = buffer.generators, []
        if how == "garbage":
            generators.append(generators)
            return
        for generator in generators:
            with suppress(KeyError):
                generator.close() if how == "break" else generator.throw(KeyError())

    @precondition(lambda self: self.buffers)
    @rule(which=picks)
    def close_a_session_buffer(self, which):
        buffer = pick(self.buffers, which)
        if buffer.generators and self.world.is_open:
            self.each_refuses(lambda rank: buffer.on[rank].close())
            return
        self.buffers.remove(buffer)
        self.each(lambda rank: buffer.on[rank].close())

    @precondition(lambda self: self.tensors)
    @rule(which=picks, rank=ranks)
    def drop_a_tensor_on_one_rank(self, which, rank):
        tensor = pick(self.tensors, which)
        self.tensors.remove(tensor)
        del tensor.on[rank]
        self.half_dropped_tensors.append(tensor)

    @precondition(lambda self: self.buffers)
    @rule(which=picks, rank=ranks)
    def drop_a_session_buffer_on_one_rank(self, which, rank):
        buffer = pick(self.buffers, which)
        self.buffers.remove(buffer)
        garbage = [buffer.on.pop(rank), buffer.generators and buffer.generators.pop(rank)]
        garbage.append(garbage)
        self.half_dropped.append(buffer)

    @rule()
    def collect_garbage(self):
        self.freed = self.freed[1:]
        gc.collect()

    @invariant()
    def live_tensors_keep_their_values(self):
        for tensor in self.tensors + self.half_dropped_tensors:
            assert all((own == tensor.value).all() for own in tensor.on)

    def teardown(self):
        with self.pool:
            self.each(lambda rank: self.world.on[rank].close())
        self.live_tensors_keep_their_values()


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Hides the interpreter's other objects from the collector."""
    gc.freeze()
    yield
    gc.unfreeze()


TestRandomOrders = Job.TestCase
TestRandomOrders.settings = settings(
    max_examples=int(ORDERS or 20),
    stateful_step_count=40,
    derandomize=not ORDERS,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
