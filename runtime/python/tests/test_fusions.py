"""The epilogues that differ in what they read, and MXFP8."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from ranks import integers, job, refused, total

from symheap import Epilogue, Experts, Format

SHAPE = (3, 64)
ONES = np.ones(64, np.float32)


def norm_of(z):
    return z / np.sqrt((z**2).mean(1, keepdims=True) + 1e-6)


def experts_of(rank):
    row_of = np.array([[4, 0], [-1, 2], [1, 1]], np.int32)
    weights = integers(rank, (3, 2)) / 4
    return Experts(integers(rank, (5, 64)), row_of, weights, integers(9 + rank, SHAPE))


def test_a_norm_needs_no_residual():
    def body(communicator):
        data = integers(communicator.rank, SHAPE)
        assert communicator.all_reduce(data, epilogue=Epilogue(None, ONES, norm_out=data)) is data
        assert_allclose(data, norm_of(total(range(2), SHAPE)), rtol=1e-5)

    job(2, body)


def test_a_sharded_residual_changes_only_own_rows_and_all_get_mxfp8():
    def body(communicator):
        data, residual = integers(communicator.rank, SHAPE), integers(7, SHAPE)
        expected, z = residual.copy(), total(range(2), SHAPE) + residual
        codes, scales = np.zeros(SHAPE, np.uint8), np.zeros((3, 2), np.uint8)
        epilogue = Epilogue(
            residual,
            ONES,
            norm_out=data,
            format=Format("mxfp8", scale_layout="linear"),
            quant_out=codes,
            scale_out=scales,
            sharded_residual=True,
        )
        communicator.all_reduce(data, epilogue=epilogue)
        own = communicator.own_tokens(3)
        assert own == [range(2), range(2, 3)][communicator.rank]
        expected[own] = z[own]
        assert_array_equal(residual, expected)
        assert_allclose(data, norm_of(z), rtol=1e-5)
        largest = abs(data).reshape(3, 2, 32).max(2)
        assert_array_equal(scales, 127 + np.ceil(np.log2(largest / 448)))

    job(2, body)


def test_a_moe_finalize_makes_the_input():
    def finalized(experts):
        weights = experts.expert_weight * (experts.row_of >= 0)
        rows = experts.expert_out[experts.row_of]
        return (weights[..., None] * rows).sum(1) + experts.shared_out

    def body(communicator):
        data, residual = np.full(SHAPE, np.nan, np.float32), integers(7, SHAPE)
        z = residual + sum(finalized(experts_of(rank)) for rank in range(2))
        epilogue = Epilogue(residual, ONES, norm_out=data, experts=experts_of(communicator.rank))
        communicator.all_reduce(data, epilogue=epilogue)
        assert_array_equal(residual, z)
        assert_allclose(data, norm_of(z), rtol=1e-5)

    job(2, body)


def test_experts_of_another_type_or_shape_are_refused():
    def body(communicator):
        data, residual, experts = integers(0, SHAPE), integers(1, SHAPE), experts_of(0)
        for name, tensor in [
            ("expert_out", integers(0, (10, 32))),
            ("row_of", experts.row_of.astype(np.int64)),
            ("row_of", experts.row_of.reshape(2, 3)),
            ("expert_weight", experts.expert_weight.astype(np.float16)),
            ("shared_out", ONES),
        ]:
            changed = experts._replace(**{name: tensor})
            epilogue = Epilogue(residual, ONES, norm_out=data, experts=changed)
            with refused(name):
                communicator.all_reduce(data, epilogue=epilogue)
        with refused("experts"):
            Epilogue(residual, ONES, norm_out=data, experts=tuple(experts))

    job(1, body)
