"""Arguments that are not tensors."""

import numpy as np
import pytest
from ranks import MemoryStore, refused, start

import symheap


def test_every_bad_value_is_refused_by_name():
    data, fp8 = np.ones(4, np.float32), symheap.Format("fp8")
    with start() as world, world.session_buffer(1024, 1).session() as session:
        for argument, call in [
            ("color", lambda: world.split(-1)),
            ("color", lambda: world.split(None)),
            ("color", lambda: world.split(1 << 64)),
            ("shape", lambda: world.empty(2.0, np.float32)),
            ("shape", lambda: world.empty((2, "3"), np.float32)),
            ("shape", lambda: world.empty(1 << 63, np.float32)),
            ("shape", lambda: world.empty((0, 1 << 62, 4), np.float32)),
            ("shape", lambda: world.empty([1] * 65, np.float32)),
            ("dtype", lambda: world.empty(4, ("f4", -1))),
            ("dtypes", lambda: world.prepare_collectives(np.float32)),
            ("method", lambda: world.all_reduce(data, method=None)),
            ("method", lambda: world.prepare(data, method=2)),
            ("fp32_acc", lambda: world.all_reduce(data, fp32_acc="no")),
            ("fp32_acc", lambda: world.prepare(data, fp32_acc="no")),
            ("pdl", lambda: world.all_reduce(data, pdl=None)),
            ("complete_late", lambda: world.all_reduce(data, complete_late=2)),
            ("flat", lambda: world.barrier(flat="yes")),
            ("slice_bytes", lambda: world.session_bytes([-1])),
            ("slice_bytes", lambda: world.session_bytes(16)),
            ("max_bytes", lambda: world.session_buffer(-1, 1)),
            ("max_calls", lambda: world.session_buffer(1024, 1.5)),
            ("overlap_from", lambda: world.session_buffer(1024, 1, overlap_from=-1)),
            ("shapes", lambda: session.gather_inputs(4, np.float32)),
            ("shapes", lambda: session.scatter_inputs([(0.5,)], np.float32)),
            ("inputs", lambda: session.all_gather_batch(None)),
            ("inputs", lambda: session.reduce_scatter_batch([])),
            ("name", lambda: symheap.Format(8)),
            ("group_size", lambda: symheap.Format("group_fp8", group_size=-128)),
            ("scale_layout", lambda: symheap.Format("fp4", scale_layout=None)),
            ("tokens", lambda: fp8.quant_bytes(-1, 8)),
            ("hidden", lambda: fp8.scale_bytes(1, 1 << 32)),
            ("eps", lambda: symheap.Epilogue(data, data, eps=None)),
            ("weight_bias", lambda: symheap.Epilogue(data, data, weight_bias="1")),
        ]:
            with refused(argument):
                call()
        assert "invalid method" in world.supports(data, method=2).detail
        assert world.dump_state()["enqueued"] == 0


@pytest.mark.parametrize(
    "option",
    [
        {"backend": None},
        {"timeout": "soon"},
        {"max_sms": 1 << 32},
        {"deterministic": "yes"},
        {"rank": "0"},
        {"world_size": 1.0},
        {"store": "localhost:29500"},
    ],
)
def test_an_option_of_the_wrong_type_is_refused_before_any_rank_is_waited_for(option):
    usual = {"store": MemoryStore(), "rank": 0, "world_size": 2, "backend": "sim"}
    with refused(*option):
        symheap.init(**usual | option)


def test_numpys_integers_and_any_iterable_will_do():
    one, four = np.int32(1), np.int64(4)
    with start(rank=np.int64(0), ranks=one, heap_bytes=four << 23, max_sms=four) as world:
        for shape in [four, np.array(4), np.array([4]), (four,), iter([4])]:
            assert world.empty(shape, np.float32).shape == (4,)
        assert world.split(one).members == [0]
        with world.session_buffer(world.session_bytes(iter([four] * 2)), one).session() as session:
            inputs = session.gather_inputs(iter([four, (one, four)]), np.uint8)
            gathered = session.all_gather_batch(iter(inputs)).wait()
            assert [tensor.shape for tensor in gathered] == [(1, 4), (1, 1, 4)]
