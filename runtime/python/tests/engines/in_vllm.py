"""vLLM's own groups, layers and operators over the plug-in, for two ranks under torchrun.

It needs SYMHEAP_VLLM=1. Without a GPU, vLLM takes its generic communicator over gloo.
"""

import contextlib
from unittest import mock

import torch
import vllm.plugins
from checks import DEVICE, RANK, RANKS, assert_close, norm, terms, total, warnings_of_symheap
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state, tensor_model_parallel_all_reduce
from vllm.model_executor.layers.linear import RowParallelLinear


def import_fusion_pass():
    """It names operators of vLLM's GPU library, which does not load without a GPU."""
    stand_in = mock.patch.object(torch.ops, "_C", mock.MagicMock(), create=True)
    with stand_in if DEVICE == "cpu" else contextlib.nullcontext():
        from vllm.compilation.passes.fusion import allreduce_rms_fusion
    return allreduce_rms_fusion


def check_all_reduce(calls_so_far):
    layer = RowParallelLinear(8 * RANKS, 4, bias=False, params_dtype=torch.float32).to(DEVICE)
    layer.weight.data.copy_(terms(RANK, 4, 8))
    expected = sum(terms(rank + 5, 3, 8) @ terms(rank, 4, 8).T for rank in range(RANKS))
    assert_close(layer(terms(RANK + 5, 3, 8))[0], expected)
    name = parallel_state.get_tp_group().unique_name
    assert_close(torch.ops.vllm.all_reduce(terms(RANK, 3, 8), group_name=name), total(3, 8))
    assert calls_so_far() == 2

    with warnings_of_symheap() as warnings:
        for _ in range(2):
            summed = tensor_model_parallel_all_reduce(terms(RANK, 3, 8).long())
            assert_close(summed, total(3, 8).long())
    assert (len(warnings), calls_so_far()) == (1, 2)


def check_fused(fusion):
    patterns, gamma, scale = fusion.ar_fusion_patterns, terms(8, 32), terms(0, 1).abs() + 2
    summed = total(3, 32) + terms(7, 3, 32)

    def fused(pattern, **outputs):
        data, residual = terms(RANK, 3, 32), terms(7, 3, 32)
        settings = fusion.FlashInferFusedAllReduceParams(RANKS).get_trtllm_fused_allreduce_kwargs()
        torch.ops.vllm.flashinfer_trtllm_fused_allreduce_norm(
            data, residual, gamma, 1e-5, pattern_code=pattern, **settings, **outputs
        )
        return data, residual

    normed = norm(summed, gamma, 1e-5)
    assert_close(fused(patterns.kARResidualRMSNorm), (normed, summed))
    out = torch.empty_like(summed)
    found = fused(patterns.kARResidualRMSNorm, norm_out=out, weight_bias=1.0)
    assert_close((*found, out), (summed, terms(7, 3, 32), norm(summed, gamma + 1, 1e-5)))

    codes = torch.empty_like(summed, dtype=torch.float8_e4m3fn)
    _, residual = fused(patterns.kARResidualRMSNormFP8Quant, quant_out=codes, scale_factor=scale)
    assert_close(residual, summed)
    # E4M3 keeps four bits.
    assert_close(codes.float() * scale, normed, rtol=1 / 16, atol=0.01)

    codes = summed.new_empty((3, 16), dtype=torch.uint8)
    scales = summed.new_empty((128, 4), dtype=torch.float8_e4m3fn)
    outputs = {"quant_out": codes, "scale_out": scales, "scale_factor": scale}
    fused(patterns.kARResidualRMSNormFP4Quant, **outputs)
    # In a tile of 128 x 4, the first tokens' scales lie 16 bytes apart.
    expected = normed.view(3, 2, 16).abs().amax(-1) / 6 * scale
    assert_close(scales.float().view(32, 16)[:3, :2], expected, rtol=1 / 16, atol=0)


def main():
    vllm.plugins.load_general_plugins()
    fusion = import_fusion_pass()
    backend = "gloo" if DEVICE == "cpu" else "nccl"
    config = VllmConfig(
        device_config=vllm.config.DeviceConfig(DEVICE), parallel_config=ParallelConfig()
    )
    with set_current_vllm_config(config):
        parallel_state.init_distributed_environment(RANKS, RANK, "env://", RANK, backend)
        parallel_state.initialize_model_parallel(RANKS, backend=backend)
        from symheap._engines.vllm import _reducers

        (reducer,) = _reducers.values()
        check_all_reduce(lambda: reducer.communicator.dump_state()["enqueued"])
        check_fused(fusion)
    parallel_state.destroy_model_parallel()
    assert not _reducers
    parallel_state.destroy_distributed_environment()
    print(f"rank {RANK}: vLLM {vllm.__version__} passed on {DEVICE}", flush=True)


main()
