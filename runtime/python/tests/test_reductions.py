"""Reductions and types beyond the sum of floats. The library's own tests cover the whole table."""

import numpy as np
from numpy.testing import assert_array_equal
from ranks import integers, job, refused, start

RANKS = 2
ORACLES = {
    "sum": np.add.reduce,
    "prod": np.multiply.reduce,
    "min": np.minimum.reduce,
    "max": np.maximum.reduce,
    "avg": lambda terms: np.mean(terms, axis=0),
}


def expected(op, shape, dtype):
    """NumPy's integers wrap too, once they are cut to their type."""
    return ORACLES[op]([integers(rank, shape, dtype) for rank in range(RANKS)]).astype(dtype)


def test_each_reduction_and_each_type_reaches_the_right_kernel():
    # Signed and unsigned types differ only in their order.
    cases = [("max", dtype) for dtype in [np.int8, np.uint8, np.int32, np.uint32, np.uint64]]
    cases += [("min", np.int64), ("prod", np.int8), ("avg", np.float64), ("sum", np.int64)]

    def body(communicator):
        for op, dtype in cases:
            data = integers(communicator.rank, 33, dtype)
            assert communicator.supports(data, op=op)
            communicator.all_reduce(data, op=op)
            assert_array_equal(data, expected(op, 33, dtype), f"{op} of {dtype}")

    job(RANKS, body)


def test_reduce_scatter_and_reduce_take_a_reduction():
    def body(communicator):
        rank, largest = communicator.rank, expected("max", (RANKS, 5), np.int32)
        data = integers(rank, (RANKS, 5), np.int32)
        own = communicator.reduce_scatter(data, np.zeros(5, np.int32), op="max")
        assert_array_equal(own, largest[rank])
        for root in range(RANKS):
            output = communicator.reduce(data, np.zeros_like(data), root, op="max")
            assert_array_equal(output, largest * (rank == root))

    job(RANKS, body)


def test_what_cannot_be_reduced_is_refused_by_name():
    data = np.ones(4, np.float32)
    with start() as world:
        for argument, reason, call in [
            ("op", "xor", lambda: world.all_reduce(data, op="xor")),
            ("op", "not a string", lambda: world.reduce_scatter(data, data, op=None)),
            ("input", "int16", lambda: world.all_reduce(np.ones(4, np.int16))),
            ("input", "bool", lambda: world.reduce(data > 0, data > 0, 0)),
            ("root", "whole number", lambda: world.reduce(data, data, -1)),
            ("root", None, lambda: world.reduce(data, data, 1)),
            ("output", "shape", lambda: world.reduce(data, np.ones((2, 2), np.float32), 0)),
        ]:
            with refused(argument, reason):
                call()
        assert "invalid op" in world.supports(data, op="xor").detail
