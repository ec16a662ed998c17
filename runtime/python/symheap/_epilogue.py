"""What can be fused into an all-reduce. These classes are Python's, so that it can be compiled."""

from functools import cached_property
from typing import NamedTuple

from . import _native, _tracing
from ._frameworks import Tensor


class Format(_native.Format):
    """A way to quantise: "fp8", "dynamic_fp8", "group_fp8", "group_fp8_f32", "mxfp8" or "fp4".

    `group_size` is for FP8 groups, whose scales are always column-major, and `scale_layout` is for
    MXFP8 and FP4.
    """

    def __init__(self, name: str, *, group_size: int = 128, scale_layout: str = "128x4") -> None:
        self._arguments = (name, int(group_size), scale_layout)


class Experts(NamedTuple):
    """What a MoE finalize adds up into the call's input, whose own values are not read.

    Token t gets the sum over k of expert_weight[t, k] * expert_out[row_of[t, k]], plus
    shared_out[t]. `row_of` is int32, and -1 adds nothing. `expert_weight` is float32.
    """

    expert_out: Tensor
    row_of: Tensor
    expert_weight: Tensor
    shared_out: Tensor | None = None


def _field(place: int) -> property:
    """A frozen dataclass would be slower to make, and programs make one for each call."""
    return property(lambda epilogue: epilogue._fields[place])


class Epilogue:
    """Residual, RMSNorm over the last axis, and quantisation. Its attributes are read-only.

    The call's output gets z = sum + residual. `norm_out` gets
    y = z * rsqrt(mean(z^2) + eps) * (weight_bias + gamma), and may be the call's input.
    `quant_out` gets y in `format`, and `scale_out` that format's scales; both may have any type.
    `scale` is a number, by default 1, or a float32 tensor of one element that the kernel reads.

    If `residual` is None, z is the sum. With `sharded_residual`, a rank reads and writes only the
    rows of z that `Communicator.own_tokens` gives. Peers may then write a symmetric `norm_out`, so
    that must be the same range on all ranks.
    """

    def __init__(
        self,
        residual: Tensor | None,
        gamma: Tensor,
        *,
        norm_out: Tensor | None = None,
        format: Format | None = None,
        quant_out: Tensor | None = None,
        scale_out: Tensor | None = None,
        scale: float | Tensor | None = None,
        eps: float = 1e-6,
        weight_bias: float = 0.0,
        sharded_residual: bool = False,
        experts: Experts | None = None,
    ) -> None:
        outputs, scale = (norm_out, format, quant_out, scale_out), 1.0 if scale is None else scale
        self._fields = (
            residual,
            gamma,
            *outputs,
            scale,
            eps,
            weight_bias,
            sharded_residual,
            experts,
        )
        if not _tracing.is_on():
            self._native = _native.Epilogue(*self._fields)

    residual, gamma, norm_out, format, quant_out, scale_out, scale, eps, weight_bias = map(
        _field, range(9)
    )
    sharded_residual, experts = _field(9), _field(10)

    @cached_property
    def _native(self) -> _native.Epilogue:
        """For one that was made in compiled code, and is used outside it."""
        return _native.Epilogue(*self._fields)
