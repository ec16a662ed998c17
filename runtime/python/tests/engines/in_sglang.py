"""SGLang's own groups, layers and operators over the plug-in, for two ranks under torchrun.

It needs SYMHEAP_SGLANG=1.
"""

import contextlib
from unittest import mock

import sglang
import torch
from checks import DEVICE, RANK, RANKS, assert_close, norm, terms, total, warnings_of_symheap
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import ServerArgs


def check_all_reduce(group, calls_so_far):
    def all_reduce(data):
        """`group.all_reduce` ends here for a GPU's tensors, but keeps the CPU's for itself."""
        return group._all_reduce_out_place(data, "auto")

    with group.ca_comm.capture():
        assert_close(all_reduce(terms(RANK, 3, 8)), total(3, 8))
    assert calls_so_far() == 1
    with warnings_of_symheap() as warnings:
        for _ in range(2):
            assert_close(all_reduce(terms(RANK, 3, 8).long()), total(3, 8).long())
    assert (len(warnings), calls_so_far()) == (1, 1)


def check_fused(calls_so_far):
    layer = RMSNorm(32, eps=1e-5).to(DEVICE).requires_grad_(False)
    layer.weight.copy_(terms(8, 32))
    summed, before = total(3, 32) + terms(7, 3, 32), calls_so_far()
    eager = layer.forward_with_allreduce_fusion
    for run in [eager, torch.compile(eager, fullgraph=True, backend="aot_eager")]:
        found = run(terms(RANK, 3, 32), terms(7, 3, 32))
        assert_close(found, (norm(summed, layer.weight, 1e-5), summed))
    assert calls_so_far() == before + 2


def main():
    load_plugins()
    backend = "gloo" if DEVICE == "cpu" else "nccl"
    arguments = ServerArgs(model_path="dummy", tp_size=RANKS)
    publish(arguments, role="test", ranks=SpawnRanks(world_rank=RANK))
    parallel_state.init_distributed_environment(RANKS, RANK, "env://", RANK, backend)
    # SGLang starts NCCL even where there is no GPU.
    nccl = "sglang.srt.distributed.device_communicators.pynccl.PyNcclCommunicator"
    with mock.patch(nccl, return_value=None) if DEVICE == "cpu" else contextlib.nullcontext():
        parallel_state.initialize_model_parallel(backend=backend)
    group = parallel_state.get_tp_group()

    def calls_so_far():
        return group.ca_comm.reducer.communicator.dump_state()["enqueued"]

    check_all_reduce(group, calls_so_far)
    check_fused(calls_so_far)
    torch.distributed.barrier(group.cpu_group)
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()
    print(f"rank {RANK}: SGLang {sglang.__version__} passed on {DEVICE}", flush=True)


main()
