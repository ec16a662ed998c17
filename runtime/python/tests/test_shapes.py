"""Tensors of the right size, in which a result would be read wrongly."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ranks import integers, job, refused, start, total

import symheap


def test_ranks_follow_each_other_along_the_first_axis():
    right = [
        ((4, 6), [(2, 4, 6), (8, 6), (48,), (2, 24), (1, 8, 6), (8, 2, 3)]),
        ((2, 2), [(2, 2, 2), (4, 2)]),
        ((6,), [(2, 6), (12,), (4, 3)]),
        ((1, 6), [(2, 6), (1, 12)]),
        ((3, 4, 5), [(6, 4, 5), (24, 5), (6, 20)]),
        ((), [(2,)]),
    ]
    wrong = [
        ((4, 6), [(4, 12), (4, 2, 6), (4, 6, 2), (6, 8), (12, 4)]),
        ((2, 3), [(2, 6)]),
        ((6,), [(6, 2)]),
        ((6, 1), [(6, 2)]),
        ((3, 4, 5), [(3, 8, 5), (3, 4, 10)]),
    ]

    def pairs(cases):
        return [(own, whole) for own, wholes in cases for whole in wholes]

    def body(world):
        for own, whole in pairs(wrong):
            with refused("output", "first axis"):
                world.all_gather(np.ones(own, np.float32), np.ones(whole, np.float32))
            with refused("output", "first axis"):
                world.reduce_scatter(np.ones(whole, np.float32), np.ones(own, np.float32))
        for own, whole in pairs(right):
            data = np.asarray(integers(world.rank, own))
            gathered = world.all_gather(data, np.empty(whole, np.float32))
            assert_array_equal(gathered.reshape(2, *own)[1], integers(1, own))
            summed = world.reduce_scatter(integers(world.rank, whole), np.empty(own, np.float32))
            assert_array_equal(summed, total(range(2), whole).reshape(2, *own)[world.rank])

    job(2, body)


GROUPS, GROUP_SIZE = 5, 16
HIDDEN = GROUPS * GROUP_SIZE


def quantize(world, tokens, name, scale_out, quant_out=None):
    """Returns the scales that FP8 groups should have."""
    data, gamma = integers(0, (tokens, HIDDEN)), np.repeat(8 ** np.arange(GROUPS), GROUP_SIZE)
    epilogue = symheap.Epilogue(
        np.zeros_like(data),
        gamma.astype(np.float32),
        norm_out=data,
        format=symheap.Format(name, group_size=GROUP_SIZE, scale_layout="linear"),
        quant_out=np.empty(data.shape, np.uint8) if quant_out is None else quant_out,
        scale_out=scale_out,
    )
    world.all_reduce(data, epilogue=epilogue)
    largest = abs(data).reshape(tokens, GROUPS, GROUP_SIZE).max(2)
    return 2 ** np.ceil(np.log2(largest / 448))


def column_major(tokens, columns, dtype):
    """As DeepGEMM takes them: each column starts on a 16-byte boundary."""
    return np.zeros((columns, -(-tokens // 4) * 4), dtype).T[:tokens]


@pytest.mark.parametrize("tokens", [1, 6, 8])
def test_group_scales_land_in_deepgemms_tensors(tokens):
    with start() as world:
        words = column_major(tokens, 2, np.int32)
        expected = quantize(world, tokens, "group_fp8", words)
        exponents = words.copy().view(np.uint8)[:, :GROUPS]
        assert_allclose(2 ** (exponents - 127.0), expected)
        for same_memory in [words.base, words.base.ravel().view(np.uint8)]:
            same_memory[:] = 0
            quantize(world, tokens, "group_fp8", same_memory)
            assert_array_equal(words.copy().view(np.uint8)[:, :GROUPS], exponents)

        floats = column_major(tokens, GROUPS, np.float32)
        quantize(world, tokens, "group_fp8_f32", floats)
        assert_allclose(floats, expected)


def test_quantised_outputs_in_another_order_are_refused():
    with start() as world:
        for name, scales in [
            ("group_fp8", np.zeros((12, 2), np.int32)),
            ("group_fp8", np.zeros((3, 4, 2), np.int32)),
            ("group_fp8", np.zeros((12, GROUPS), np.float32)),
            ("group_fp8", column_major(12, GROUPS, np.float32)),
            ("group_fp8", column_major(16, 2, np.int32)[:12]),
            ("group_fp8", np.zeros(200, np.uint8)[::2]),
            ("group_fp8_f32", np.zeros((12, GROUPS), np.float32)),
            ("group_fp8_f32", column_major(12, GROUPS, np.int32)),
        ]:
            with refused("scale_out", r"column-major.*strides \[1, 12\]"):
                quantize(world, 12, name, scales)
        with refused("scale_out", "tokens come first"):
            quantize(world, 12, "fp4", np.zeros((GROUPS, 12), np.uint8))
        with refused("scale_out", "not contiguous"):
            quantize(world, 12, "fp4", column_major(12, GROUPS, np.uint8))
        with refused("quant_out", "tokens come first"):
            quantize(world, 12, "fp8", None, np.zeros((HIDDEN, 12), np.uint8))
