"""What can be fused into an all-reduce. These classes are Python's, so that it can be compiled."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property

from . import _native, _tracing
from ._frameworks import Tensor


class Format(_native.Format):
    """A way to quantise: "fp8", "dynamic_fp8", "group_fp8", "group_fp8_f32" or "fp4".

    `group_size` is for FP8 groups, whose scales are always column-major, and `scale_layout` is for
    FP4.
    """

    def __init__(self, name: str, *, group_size: int = 128, scale_layout: str = "128x4") -> None:
        self._arguments = (name, int(group_size), scale_layout)


@dataclass(frozen=True, eq=False, repr=False)
class Epilogue:
    """Residual, RMSNorm over the last axis, and quantisation.

    The call's output gets z = sum + residual. `norm_out` gets
    y = z * rsqrt(mean(z^2) + eps) * (weight_bias + gamma), and may be the call's input.
    `quant_out` gets y in `format`, and `scale_out` that format's scales; both may have any type.
    `scale` is a number, or a float32 tensor of one element that the kernel reads.
    """

    residual: Tensor
    gamma: Tensor
    _: KW_ONLY
    norm_out: Tensor | None = None
    format: Format | None = None
    quant_out: Tensor | None = None
    scale_out: Tensor | None = None
    scale: float | Tensor = 1.0
    eps: float = 1e-6
    weight_bias: float = 0.0

    def __post_init__(self) -> None:
        if not _tracing.is_on():
            vars(self)["_native"] = self._checked()

    def _checked(self) -> _native.Epilogue:
        return _native.Epilogue(
            self.residual,
            self.gamma,
            self.norm_out,
            self.format,
            self.quant_out,
            self.scale_out,
            self.scale,
            self.eps,
            self.weight_bias,
        )

    # For one that was made in compiled code, and is used outside it.
    _native = cached_property(_checked)
