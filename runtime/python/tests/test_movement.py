"""The calls that move bytes, and groups that only their members form."""

import threading

import numpy as np
from numpy.testing import assert_array_equal
from ranks import integers, job, refused, start, total

RANKS = 3


def test_a_broadcast_takes_any_type_and_any_root():
    def body(communicator):
        for root, dtype in enumerate([np.int16, np.bool_, np.complex64]):
            data = integers(communicator.rank, (3, 7), dtype)
            assert communicator.broadcast(data, root) is data
            assert_array_equal(data, integers(root, (3, 7), dtype))

    job(RANKS, body)


def test_an_all_to_all_cuts_along_the_first_axis():
    # The rows that each rank sends to each.
    uneven = np.array([[1, 0, 4], [2, 2, 2], [0, 5, 1]])

    def body(communicator):
        rank = communicator.rank
        for rows, form in [(np.full((3, 3), 2), None), (uneven, list), (uneven, np.array)]:
            inputs = [integers(own, (rows[own].sum(), 3), np.int16) for own in range(RANKS)]
            parts = [np.split(inputs[own], rows[own].cumsum())[rank] for own in range(RANKS)]
            output = np.zeros((rows[:, rank].sum(), 3), np.int16)
            splits = form and {
                "input_splits": form(rows[rank]),
                "output_splits": form(rows[:, rank]),
            }
            assert communicator.all_to_all(inputs[rank], output, **splits or {}) is output
            assert_array_equal(output, np.concatenate(parts))

    job(RANKS, body)


def test_sends_involve_two_ranks_and_a_transfer_closes_a_ring():
    def body(communicator):
        rank, data = communicator.rank, np.zeros(9, np.int64)
        if rank == 0:
            communicator.send(np.full(9, -1), 2)
        if rank == 2:
            assert_array_equal(communicator.recv(data, 0), -1)
        following, previous = (rank + 1) % RANKS, (rank - 1) % RANKS
        own = integers(rank, 9, np.int64)
        communicator.transfer(sends=[(own, following)], recvs=[(data, previous)])
        assert_array_equal(data, integers(previous, 9, np.int64))

    job(RANKS, body)


def test_a_subgroup_needs_only_its_members():
    finished = threading.Barrier(RANKS)

    def body(communicator):
        if communicator.rank > 0:
            with communicator.subgroup(range(1, RANKS)) as pair:
                assert pair.members == [1, 2]
                assert_array_equal(pair.all_reduce(integers(pair.rank, 9)), total(range(2), 9))
        finished.wait(120)

    job(RANKS, body)


def test_bad_arguments_are_refused_by_name():
    data, other = np.ones((2, 2, 3), np.float32)
    frozen = np.broadcast_to(data, data.shape)
    with start() as world:
        for argument, call in [
            ("root", lambda: world.broadcast(data, 1)),
            ("root", lambda: world.broadcast(data, "0")),
            ("tensor", lambda: world.broadcast(data.T, 0)),
            ("tensor", lambda: world.recv(frozen, 0)),
            ("peer", lambda: world.send(data, 1)),
            ("peer", lambda: world.recv(data, None)),
            ("sends", lambda: world.transfer(sends=[data, 0])),
            ("output", lambda: world.all_to_all(data, other.reshape(3, 2))),
            ("output", lambda: world.all_to_all(data, other.astype(np.int32))),
            ("input_splits", lambda: world.all_to_all(data, other, input_splits=[1, 1])),
            ("input_splits", lambda: world.all_to_all(data, other, input_splits=[-2])),
            ("output_splits", lambda: world.all_to_all(data, other, output_splits=[3])),
            ("output_splits", lambda: world.all_to_all(data, other, output_splits=np.ones(1))),
            ("members", lambda: world.subgroup([0, 1])),
            ("members", lambda: world.subgroup([-1])),
            ("members", lambda: world.subgroup(0)),
        ]:
            with refused(argument):
                call()
        assert world.dump_state()["enqueued"] == 0
