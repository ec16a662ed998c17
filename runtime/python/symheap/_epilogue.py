"""What can be fused into an all-reduce."""

from dataclasses import KW_ONLY, dataclass

from ._frameworks import Tensor
from ._native import Format


@dataclass(slots=True)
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
