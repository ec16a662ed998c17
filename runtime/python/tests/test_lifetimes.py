"""Tensors, sessions and jobs that end in unusual orders."""

import gc
import os
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from ranks import in_own_process, integers, job, refused, start

import symheap


def address(tensor):
    return tensor.ctypes.data


def test_a_freed_tensor_is_not_taken_for_its_successor():
    with start() as world:
        old, ones = world.empty(256, np.float32), np.ones(256, np.float32)
        world.free(old)
        new = world.empty(256, np.float32)
        new[:] = 7
        assert address(new) == address(old)
        for argument, call in [
            ("tensor", lambda: world.free(old)),
            ("tensor", lambda: world.free(old.reshape(2, -1)[0])),
            ("tensor", lambda: world.free(np.from_dlpack(old))),
            ("input", lambda: world.all_reduce(old[8:])),
            ("output", lambda: world.all_gather(ones, old)),
            ("output", lambda: world.reduce_scatter(ones, old)),
            ("residual", lambda: world.all_reduce(ones, epilogue=symheap.Epilogue(old, ones))),
        ]:
            with refused(argument, "freed"):
                call()
        assert address(world.empty(256, np.float32)) != address(new)
        assert (world.all_reduce(new) == 7).all()
        world.free(new.reshape(2, -1))
        with refused("tensor"):
            world.free(new)


def test_another_frameworks_view_frees_a_tensor():
    with start() as world:
        tensor = world.empty(4, np.float32)
        world.free(np.from_dlpack(tensor))
        assert address(world.empty(4, np.float32)) == address(tensor)


def test_a_sessions_result_is_not_taken_for_its_successor():
    with start() as world:
        buffer, ones = world.session_buffer(1024, 1), np.ones(4, np.float32)
        results = []
        for _ in range(2):
            with buffer.session() as session:
                results.append(session.all_gather(ones).wait())
        with refused("output", "session that has ended"):
            world.all_gather(ones, results[0])
        buffer.close()
        new = world.empty(4, np.float32)
        assert address(new) == address(results[1])
        with refused("tensor", "session that has ended"):
            world.free(results[1])


def gathering(world, buffer, count=4):
    with buffer.session() as session:
        yield session.all_gather(np.full(count, world.rank, np.float32))


def break_out_of_sessions():
    # The C library unmaps an input this large when it is freed.
    count = 1 << 20

    def body(world):
        buffer = world.session_buffer(world.session_bytes([4 * count]), 1, overlap_from=0)
        for _ in gathering(world, buffer, count):
            break
        world.barrier()
        for pending in gathering(world, buffer):
            assert_array_equal(pending.wait()[:, 0], [0, 1])
        buffer.close()

    job(2, body)


def test_a_break_out_of_a_generator_ends_its_session():
    in_own_process(break_out_of_sessions)


def test_a_break_on_one_rank_matches_the_blocks_end_on_another():
    def body(world):
        for _ in gathering(world, world.session_buffer(1024, 1)):
            if world.rank == 0:
                break
        assert world.all_reduce(np.ones(1, np.float32)) == 2

    job(2, body, timeout=5)


def test_a_collected_generators_session_ends_when_its_buffer_is_next_used():
    def body(world):
        buffer = world.session_buffer(1024, 1)
        cycle = [gathering(world, buffer)]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        if world.rank == 0:
            gc.collect()
        assert world.dump_state()["enqueued"] == 1
        assert world.all_reduce(np.ones(1, np.float32)) == 2
        for pending in gathering(world, buffer):
            assert_array_equal(pending.wait()[:, 0], [0, 1])

    job(2, body)


def test_an_exception_leaves_a_session_without_waiting_for_other_ranks():
    has_left = threading.Event()

    def body(world):
        buffer = world.session_buffer(1024, 1)
        if world.rank == 0:
            with pytest.raises(ZeroDivisionError), buffer.session():
                raise ZeroDivisionError
            has_left.set()
        else:
            with buffer.session():
                assert has_left.wait(5)
        assert_array_equal(world.all_reduce(integers(0, 4)), 2 * integers(0, 4))

    job(2, body)


def start_and_end_jobs():
    def held():
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]

    def run():
        with start() as world:
            kept.extend([world, world.split(0), world.session_buffer(1024, 1)])
            world.free(world.empty(4, np.float32))
        with pytest.raises(ZeroDivisionError), start() as world:
            kept.extend([world, world.session_buffer(1024, 1).session().__enter__()])
            world.empty(4, np.float32)
            raise ZeroDivisionError
        with start() as world:
            outliving = world.empty(4, np.float32)
        outliving[:] = 1
        with pytest.raises(symheap.SetupError, match="heap"):
            start(heap_bytes=4096)

    gc.disable()
    kept, before = [], held()
    for _ in range(3):
        run()
    # A stream's thread ends soon after it has been let go of.
    deadline = time.monotonic() + 5
    while held() != before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert held() == before, (held(), before)


def test_a_job_that_has_ended_holds_no_descriptor_and_no_thread():
    in_own_process(start_and_end_jobs)
