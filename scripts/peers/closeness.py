"""How far apart two results are, and how far apart they may be.

Sums must be equal. The norm depends on the order of its reduction and on approximate reciprocals,
so it may be one step off, and so may a few of the values that are quantised from it.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Steps = NDArray[np.int64]

# The fraction of each tensor that may be one step off.
ALLOWED = {"output": 0, "residual_out": 0, "norm_out": 1, "quant_out": 0.01, "scale_out": 0.01}


@dataclass(frozen=True)
class Tally:
    tensor: str
    count: int
    near: int
    far: int
    allowed_near: int

    @classmethod
    def of(cls, tensor: str, steps: Steps) -> "Tally":
        """`steps` has a row a rank. A fraction is rounded up to whole elements of a row."""
        allowed = int(np.ceil(ALLOWED[tensor] * steps[0].size)) * len(steps)
        return cls(tensor, steps.size, int((steps == 1).sum()), int((steps > 1).sum()), allowed)

    @property
    def agrees(self) -> bool:
        return self.far == 0 and self.near <= self.allowed_near

    def __str__(self) -> str:
        return f"{self.tensor} {self.count - self.near - self.far}/{self.near}/{self.far}"


def float_steps(ours: Bytes, theirs: Bytes, width: int) -> Steps:
    """Distances in representable values, for bf16 (width 2) or e4m3 (1). A NaN is far from all."""
    sign, largest = (0x8000, 0x7F80) if width == 2 else (0x80, 0x7E)

    def position(raw: Bytes) -> Steps:
        codes = raw.view(f"<u{width}").astype(np.int64)
        return np.where(codes & sign, sign - codes, codes)

    a, b = position(ours), position(theirs)
    return np.where(np.maximum(abs(a), abs(b)) > largest, 2, abs(a - b))


def token_scale_steps(ours: Bytes, theirs: Bytes) -> Steps:
    """For f32 scales: equal bar an approximate division, or a step of the bf16 maximum apart."""
    a, b = ours.view("<f4").astype(np.float64), theirs.view("<f4").astype(np.float64)
    error, size = abs(a - b), np.minimum(abs(a), abs(b))
    return np.select([error <= size * 2**-21, error <= size * (2**-7 + 2**-20)], [0, 1], 2)


def unpack_group_scales(raw: Bytes, tokens: int, groups: int) -> Steps:
    """[rank, token, group] exponents, from columns of four groups with rows padded to four."""
    columns, rows = -(-groups // 4), -(-tokens // 4) * 4
    token, group = np.ogrid[:tokens, :groups]
    if raw.shape[1] < 4 * ((columns - 1) * rows + tokens):
        raise ValueError(f"scale_out has only {raw.shape[1]} bytes a rank")
    return raw[:, 4 * (group // 4 * rows + token) + group % 4].astype(np.int64)


def compare(
    ours: dict[str, Bytes], theirs: dict[str, Bytes], tokens: int, group_size: int | None
) -> list[Tally]:
    """Tensors are [rank, bytes]. Scales are for groups if there is a size, or else for tokens."""
    steps = {
        name: float_steps(ours[name], theirs[name], 1 if name == "quant_out" else 2)
        for name in theirs
        if name != "scale_out"
    }
    if "scale_out" in theirs and group_size is None:
        steps["scale_out"] = token_scale_steps(
            ours["scale_out"], theirs["scale_out"][:, : 4 * tokens]
        )
    elif group_size is not None:
        groups = theirs["quant_out"].shape[1] // tokens // group_size
        a, b = (unpack_group_scales(side["scale_out"], tokens, groups) for side in (ours, theirs))
        steps["scale_out"] = abs(a - b)
        # Codes under different powers of two cannot be compared; their scale counts for them.
        steps["quant_out"] *= np.repeat((a == b).reshape(len(a), -1), group_size, axis=1)
    return [Tally.of(name, each) for name, each in steps.items()]
