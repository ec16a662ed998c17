"""The allocator behind `memory_pool`, called as PyTorch calls it on a GPU."""

import ctypes

import numpy as np
from numpy.testing import assert_array_equal
from processes import processes
from ranks import integers, refused, total

import symheap

LIBRARY = ctypes.CDLL(symheap._native.__file__)
LIBRARY.symheap_pool_alloc.restype = ctypes.c_void_p


def allocate(size):
    return LIBRARY.symheap_pool_alloc(ctypes.c_size_t(size), 0, None)


def free(address, size):
    LIBRARY.symheap_pool_free(ctypes.c_void_p(address), ctypes.c_size_t(size), 0, None)


def allocate_differently_and_sum(rank):
    with rank.start() as world:
        world._native.open_pool(64 << 10)
        with refused("communicator", "has a memory pool already"):
            world._native.open_pool(64 << 10)
        first, second = allocate(1 + 4000 * rank.number), allocate(16 << 10)
        data = np.ctypeslib.as_array((ctypes.c_float * 4096).from_address(second))
        data[:] = integers(rank.number, 4096)
        assert "no copy" in world.supports(data, method="two_shot").detail
        world.all_reduce(data, method="two_shot")
        assert allocate(48 << 10) is None
        free(second, 16 << 10)
        assert allocate(48 << 10) == second
    assert allocate(1) is None, "the pool is closed"
    assert_array_equal(data, total(range(2), 4096), "what is held outlives the job")
    return second - first


def test_each_rank_takes_its_own_places():
    with processes(2, allocate_differently_and_sum) as ranks:
        assert [own.hear() for own in ranks] == [512, 4096]
