import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ranks import integers, job, total

import symheap


@pytest.mark.parametrize("domain_size", [2, 1])
def test_sums_are_exact_on_both_kinds_of_memory(domain_size):
    def body(communicator):
        symmetric = communicator.empty((2, 7, 40), np.float32)
        for data, output in [symmetric, np.empty((2, 7, 40), np.float32)]:
            data[:] = integers(communicator.rank, (7, 40))
            assert communicator.all_reduce(data, output, method="two_shot") is output
            assert communicator.all_reduce(data) is data
            assert_array_equal([data, output], [total(range(2), (7, 40))] * 2)
        assert communicator.all_reduce(np.empty((0, 3), np.float32)).size == 0
        assert "no copy" in communicator.supports(*symmetric, method="two_shot").detail
        # A rank that is alone in its domain has no peer to stage for.
        ordinary = "staged" if domain_size > 1 else "no copy"
        assert ordinary in communicator.supports(data, method="two_shot").detail

    job(2, body, domain_size=domain_size)


def test_only_a_view_that_lies_within_a_symmetric_tensor_needs_no_copy():
    def body(communicator):
        tensor = communicator.empty(64, np.float32)
        # It runs on into the heap, and is only planned with.
        longer = np.lib.stride_tricks.as_strided(tensor, [128])
        views = [tensor, tensor[4:8], tensor[60:], longer[60:68], longer[64:68], longer[68:72]]
        plans = [communicator.supports(view, method="two_shot").detail for view in views]
        assert ["no copy" in plan for plan in plans] == [True] * 3 + [False] * 3
        assert all("staged" in plan for plan in plans[3:])

    job(2, body)


def test_a_registered_tensor_needs_no_copy_until_it_is_unregistered():
    def body(communicator):
        def is_staged(tensor):
            return "staged" in communicator.supports(tensor, method="two_shot").detail

        # The simulator shares only its own memory. To the package, unused heap is ordinary.
        symmetric = communicator.empty(64, np.float32)
        data = np.lib.stride_tricks.as_strided(symmetric, [8192])[4096:]
        assert is_staged(data) and communicator.register(data) and not is_staged(data[8:])
        data[:] = integers(communicator.rank, 4096)
        communicator.all_reduce(data, method="two_shot")
        assert_array_equal(data, total(range(2), 4096))
        for known in [symmetric, data[8:]]:
            with pytest.raises(symheap.Error, match="symmetric, or is registered already"):
                communicator.register(known)
        communicator.unregister(data)
        assert is_staged(data) and not communicator.register(np.zeros(64, np.float32))
        with pytest.raises(symheap.InvalidArgumentError, match="not registered"):
            communicator.unregister(data)
        assert communicator.register(data)

    job(2, body)


def test_an_epilogue_follows_its_formulas():
    def body(communicator):
        residual, gamma = integers(7, (3, 64)), integers(8, 64) / 64
        z = total(range(2), (3, 64)) + residual
        y = z / np.sqrt((z**2).mean(1, keepdims=True) + 0.5) * (1 + gamma)
        data, fp8 = integers(communicator.rank, (3, 64)), symheap.Format("dynamic_fp8")
        codes, scales = np.zeros(fp8.quant_bytes(3, 64), np.uint8), np.zeros(3, np.float32)
        epilogue = symheap.Epilogue(
            residual,
            gamma,
            norm_out=data,
            format=fp8,
            quant_out=codes,
            scale_out=scales,
            eps=0.5,
            weight_bias=1,
        )
        communicator.prepare(data, epilogue=epilogue)
        assert communicator.all_reduce(data, epilogue=epilogue) is residual
        assert_array_equal(residual, z)
        assert_allclose(data, y, rtol=1e-5)
        assert_allclose(scales, abs(y).max(1) / 448, rtol=1e-5)
        assert_array_equal((codes.reshape(3, 64) & 0x7F).max(1), [0x7E] * 3)

    job(2, body)


def test_a_scale_is_a_number_or_a_tensor():
    def body(communicator):
        def codes(scale):
            ones, out = np.ones((3, 8), np.float32), np.zeros(8, np.uint8)
            epilogue = symheap.Epilogue(
                ones[1], ones[2], format=symheap.Format("fp8"), quant_out=out, scale=scale
            )
            communicator.all_reduce(ones[0], epilogue=epilogue)
            return set(out)

        # E4M3 of 1, 2 and 4.
        assert [codes(1), codes(0.5), codes(np.array([0.25], np.float32))] == [
            {0x38},
            {0x40},
            {0x48},
        ]

    job(1, body)


def test_gathers_scatters_and_subgroups():
    def body(communicator):
        rank = communicator.rank
        gathered = communicator.all_gather(integers(rank, 5, np.int8), np.empty((3, 5), np.int8))
        assert_array_equal(gathered, [integers(own, 5, np.int8) for own in range(3)])
        summed = communicator.reduce_scatter(integers(rank, (3, 6)), np.empty(6, np.float32))
        assert_array_equal(summed, total(range(3), (3, 6))[rank])
        communicator.barrier()
        with communicator.split(rank % 2) as part:
            assert part.members == [[0, 2], [1]][rank % 2]
            assert_array_equal(part.all_reduce(integers(rank, 9)), total(part.members, 9))

    job(3, body)


@pytest.mark.parametrize("overlap_from", [None, 0])
def test_sessions_give_views_in_any_order(overlap_from):
    def body(communicator):
        rank = communicator.rank
        room = communicator.session_bytes([24, 3, 16, 16])
        buffer = communicator.session_buffer(room, 3, overlap_from=overlap_from)
        for _ in range(2):
            with buffer.session() as session:
                (first,) = session.gather_inputs([(2, 3)], np.float32)
                first[:] = integers(rank, (2, 3))
                batch = session.all_gather_batch([first, integers(rank, 3, np.int8)])
                staged = session.reduce_scatter(integers(rank, (4, 2)))
                (last,) = session.scatter_inputs([(8,)], np.float32)
                last[:] = integers(rank, 8)
                in_place = session.reduce_scatter(last)
                with pytest.raises(symheap.InvalidArgumentError, match="its 3 calls"):
                    session.all_gather(first)
                assert_array_equal(in_place.wait(), total(range(2), 8)[4 * rank :][:4])
                assert_array_equal(staged.wait(), total(range(2), (4, 2))[2 * rank :][:2])
                floats, bytes_ = batch.wait()
                assert_array_equal(floats, [integers(own, (2, 3)) for own in range(2)])
                assert_array_equal(bytes_, [integers(own, 3, np.int8) for own in range(2)])
                with pytest.raises(symheap.InvalidArgumentError, match="waited for"):
                    batch.wait()
                with pytest.raises(symheap.InvalidArgumentError, match="another"), buffer.session():
                    pass
            with pytest.raises(symheap.InvalidArgumentError, match="has ended"):
                session.all_gather(first)
        buffer.close()

    job(2, body)
