"""The torch.distributed back end "symheap", and `torch.ops.symheap`.

Importing this registers both. PyTorch does so by itself, unless TORCH_DEVICE_BACKEND_AUTOLOAD=0.
"""

import torch.distributed as dist

from .._bootstrap import Description, ProcessGroup
from .._communicator import Communicator
from .._errors import InvalidArgumentError
from . import _operators  # noqa: F401 (it defines them)

__all__ = ["communicator"]


def communicator(group: ProcessGroup | None = None) -> Communicator:
    """What runs a group's collectives, for epilogues, symmetric tensors and operators.

    The group is by default torch.distributed's world. It owns the communicator, so do not close it.
    """
    from ._process_group import SymheapGroup

    group = dist.group.WORLD if group is None else group
    if not isinstance(group, SymheapGroup):
        raise InvalidArgumentError("group", f'{group!r} is not one of the back end "symheap"')
    return group.communicator


def _create_group(description: Description, options: object) -> ProcessGroup:
    from ._process_group import SymheapGroup

    return SymheapGroup(description, options)


if dist.is_available():
    dist.Backend.register_backend(
        "symheap", _create_group, extended_api=True, devices=["cpu", "cuda"]
    )
