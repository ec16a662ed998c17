"""SGLang's custom all-reduce, and the function in which it fuses the norm."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from sglang.srt.layers import flashinfer_comm_fusion as fusion
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

from .._bootstrap import ProcessGroup
from .._epilogue import Epilogue
from .reducer import Reducer

Constructor = Callable[..., object]

_DISPATCH = (
    "sglang.srt.distributed.device_communicators.custom_all_reduce.dispatch_custom_allreduce"
)


def plug_in() -> None:
    HookRegistry.register(_DISPATCH, _dispatch, HookType.AROUND)
    fused = f"{fusion.__name__}.flashinfer_allreduce_residual_rmsnorm"
    HookRegistry.register(fused, _fused, HookType.AROUND)


class CustomAllReduce:
    """What SGLang expects of a group's `ca_comm`."""

    def __init__(self, reducer: Reducer) -> None:
        self.reducer = reducer
        self.disabled = False

    def should_custom_ar(self, input: Tensor) -> bool:
        return self.reducer.takes(input)

    def custom_all_reduce(self, input: Tensor) -> Tensor:
        return self.reducer.all_reduce(input)

    def capture(self) -> AbstractContextManager[None]:
        """A graph needs nothing registered, since kernels stage ordinary tensors."""
        return nullcontext()

    def close(self) -> None:
        self.disabled = True
        self.reducer.close()


def _dispatch(
    engines: Callable[..., Constructor], group: ProcessGroup, device: torch.device
) -> Constructor:
    """Gives the constructor of a group's `ca_comm`."""
    reducer = Reducer.start(group, device)
    if reducer is None:
        return engines(group=group, device=device)
    return lambda **_: CustomAllReduce(reducer)


def _fused(
    engines: Callable[..., object],
    input_tensor: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    use_attn_tp_group: bool = True,
    **hints: object,
) -> object:
    """Gives the norm and the new residual. The `hints` are for FlashInfer."""
    own = fusion.resolve_fusion_group(use_attn_tp_group=use_attn_tp_group)[2].ca_comm
    is_ours = isinstance(own, CustomAllReduce) and not own.disabled
    if not (is_ours and own.reducer.takes(input_tensor, residual, weight)):
        return engines(
            input_tensor, residual, weight, eps, use_attn_tp_group=use_attn_tp_group, **hints
        )
    normed, total = torch.empty_like(input_tensor), torch.empty_like(residual)
    epilogue = Epilogue(residual, weight, norm_out=normed, eps=eps)
    own.reducer.communicator.all_reduce(input_tensor, total, epilogue=epilogue, pdl=True)
    return normed, total
