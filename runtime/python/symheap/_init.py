"""Starting a rank."""

import importlib.util
import os
import warnings
from pathlib import Path
from typing import Literal

from . import _native
from ._bootstrap import ProcessGroup, Store, through_group, through_store
from ._communicator import Communicator
from ._errors import InvalidArgumentError
from ._frameworks import current_device


def init(
    group: ProcessGroup | None = None,
    *,
    store: Store | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    outer_rank: int | None = None,
    backend: Literal["auto", "cuda", "sim"] = "auto",
    device: int | None = None,
    heap_bytes: int = 256 << 20,
    timeout: float | None = None,
    setup_timeout: float | None = None,
    multicast: Literal["auto", "hardware", "emulate"] = "auto",
    domain_size: int | None = None,
    scratch_bytes: int | None = None,
    growing: bool = False,
    max_sms: int | None = None,
    deterministic: bool = False,
    pdl: bool = True,
) -> Communicator:
    """Starts this rank, and returns a communicator over all ranks. Collective.

    The ranks are those of `group`, by default torch.distributed's world; or `world_size` ranks that
    share `store`. Verdicts also give each one's `outer_rank`, its number in a larger job. `device`
    is by default PyTorch's current one, if it has started CUDA, and otherwise a host's ranks take
    its GPUs in turn. The heap holds all symmetric tensors and workspaces, and never grows. With
    `growing`, a workspace starts small, and takes more of the heap when an eager call needs it.
    `pdl` says whether the collectives other than all-reduce use programmatic dependent launch.

    `timeout` is the longest wait, in seconds, for a rank that makes no progress. By default that is
    30 in calls, and 120 in set-up steps such as `empty` and `close`. Start-up gets at least 120.
    `setup_timeout` is for start-up and those steps alone.
    """
    if store is not None and group is not None:
        raise InvalidArgumentError("store", "it cannot go with a group")
    own_rank, all_gather, rank_in_world = (
        through_group(group)
        if store is None
        else through_store(store, rank, world_size, setup_timeout)
    )

    if backend == "auto":
        backend = "cuda" if _native.has_gpu() else "sim"
        if backend == "sim":
            warnings.warn("symheap found no NVIDIA GPU, and simulates on the CPU", stacklevel=2)
    _point_to_own_wheels()
    options = {
        "backend": backend,
        "device": current_device() if device is None and backend == "cuda" else device,
        "heap_bytes": heap_bytes,
        "timeout": timeout,
        "setup_timeout": setup_timeout,
        "outer_rank": rank_in_world if outer_rank is None else outer_rank,
        "multicast": multicast,
        "domain_size": domain_size,
        "scratch_bytes": scratch_bytes,
        "growing": growing,
        "max_sms": max_sms,
        "deterministic": deterministic,
        "pdl": pdl,
    }
    job = _native.Job(own_rank, all_gather, options)
    try:
        for warning in job.warnings if own_rank == 0 else ():
            warnings.warn(f"symheap: {warning}", stacklevel=2)
        return Communicator(_native.Communicator(job))
    except BaseException:
        job.abandon()
        raise


def _point_to_own_wheels() -> None:
    """The library would ask the `python3` on the path, which may be another interpreter."""
    spec = importlib.util.find_spec("nvidia")
    if folders := spec and spec.submodule_search_locations:
        sites = os.pathsep.join(str(Path(folder).parent) for folder in folders)
        os.environ.setdefault("SYMHEAP_WHEELS", sites)
