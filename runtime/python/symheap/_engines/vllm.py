"""vLLM's tensor-parallel all-reduce, and the operator into which it fuses the norm."""

from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.distributed.parallel_state import GroupCoordinator, get_tp_group

from .._epilogue import Epilogue, Format
from .._errors import InvalidArgumentError, UnsupportedError
from .reducer import Reducer

Argument = Any

_FUSED = "flashinfer_trtllm_fused_allreduce_norm"
#: By FlashInfer's names of the patterns.
_FORMATS = {
    "kARResidualRMSNorm": None,
    "kARResidualRMSNormFP8Quant": Format("fp8"),
    "kARResidualRMSNormFP4Quant": Format("fp4", scale_layout="128x4"),
}
_OVERRIDES = torch.library.Library("vllm", "IMPL")
#: By the unique names of their groups.
_reducers: dict[str, Reducer] = {}


def plug_in() -> None:
    """vLLM has no hook for a communicator, so this extends the constructor of its groups."""
    construct = GroupCoordinator.__init__

    @wraps(construct)
    def construct_and_route(
        group: GroupCoordinator, *arguments: object, **keywords: object
    ) -> None:
        construct(group, *arguments, **keywords)
        if group.unique_name.startswith("tp:") and group.device_communicator is not None:
            _route(group)

    GroupCoordinator.__init__ = construct_and_route


def _route(group: GroupCoordinator) -> None:
    reducer = Reducer.start(group.cpu_group, group.device, deterministic=envs.VLLM_BATCH_INVARIANT)
    if reducer is None:
        return
    engines = group.device_communicator
    all_reduce, destroy = engines.all_reduce, engines.destroy

    def close() -> None:
        _reducers.pop(group.unique_name, None)
        reducer.close()
        destroy()

    engines.all_reduce = lambda input_: (
        reducer.all_reduce(input_) if reducer.takes(input_) else all_reduce(input_)
    )
    engines.destroy = close
    _reducers[group.unique_name] = reducer
    _route_fused(group.device.type.upper())


@cache
def _route_fused(dispatch_key: str) -> None:
    # Importing this defines the operator, if FlashInfer is there. It needs vLLM's GPU library.
    from vllm.compilation.passes.fusion import allreduce_rms_fusion as fusion

    if fusion.flashinfer_comm is None:
        return
    engines = fusion.call_trtllm_fused_allreduce_norm
    formats = {getattr(fusion.ar_fusion_patterns, name): own for name, own in _FORMATS.items()}

    def fused(*arguments: Argument, **keywords: Argument) -> None:
        reducer = _reducers.get(get_tp_group().unique_name)
        if reducer is not None:
            try:
                return _fused(reducer, formats, *arguments, **keywords)
            except (InvalidArgumentError, UnsupportedError) as refusal:
                reducer.decline(refusal)
        engines(*arguments, **keywords)

    _OVERRIDES.impl(_FUSED, fused, dispatch_key, allow_override=True)


def _fused(
    reducer: Reducer,
    formats: dict[int, Format | None],
    allreduce_in: Tensor,
    residual: Tensor,
    rms_gamma: Tensor,
    rms_eps: float,
    world_size: int,
    launch_with_pdl: bool,
    fp32_acc: bool,
    max_token_num: int,
    pattern_code: int,
    norm_out: Tensor | None = None,
    quant_out: Tensor | None = None,
    scale_out: Tensor | None = None,
    scale_factor: Tensor | None = None,
    weight_bias: float = 0.0,
) -> None:
    """It has the operator's arguments.

    Without `norm_out`, the norm replaces the input and the new residual the old. With it, the new
    residual replaces the input.
    """
    if pattern_code not in formats:
        raise UnsupportedError(f"FlashInfer's pattern {pattern_code} is unknown")
    format = formats[pattern_code]
    output, normed = (residual, allreduce_in) if norm_out is None else (allreduce_in, norm_out)
    epilogue = Epilogue(
        residual,
        rms_gamma,
        norm_out=None if format else normed,
        format=format,
        quant_out=quant_out,
        scale_out=scale_out,
        scale=scale_factor,
        eps=rms_eps,
        weight_bias=weight_bias,
    )
    reducer.communicator.all_reduce(
        allreduce_in, output, epilogue=epilogue, fp32_acc=fp32_acc, pdl=launch_with_pdl
    )
