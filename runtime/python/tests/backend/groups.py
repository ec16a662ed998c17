"""Groups on any ranks at any time, and their end."""

from unittest import SkipTest

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from .rank import DEVICE, RANK, RANKS, assert_equal, meet, of_all, raises, values

# PyTorch 2.6 does not tell a back end that a group is destroyed.
TELLS_OF_THE_END = hasattr(dist.ProcessGroup, "shutdown")


def assert_sums(group, ranks, device=DEVICE):
    data = values(RANK, 9).to(device)
    dist.all_reduce(data, group=group)
    assert_equal(data, of_all(9, ranks=ranks).sum(0).to(device))


def check_overlapping_groups_whose_other_ranks_are_busy():
    for ranks in [[0, 2], [1, 2], [1]]:
        if RANK not in ranks:
            meet()
        group = dist.new_group(ranks, group_desc="a few")
        if RANK in ranks:
            assert (group.name(), group.group_desc) == ("symheap", "a few")
            assert dist.get_backend(group) == "symheap"
            assert_sums(group, ranks)
            data = values(RANK, 9)
            dist.broadcast(data, ranks[-1], group)
            assert_equal(data, values(ranks[-1], 9))
            meet()
    assert_sums(None, range(RANKS))


def check_a_mesh_and_another_back_end():
    mesh = init_device_mesh(DEVICE, (1, RANKS), mesh_dim_names=("outer", "inner"))
    assert_sums(mesh.get_group("outer"), [RANK])
    assert_sums(mesh.get_group("inner"), range(RANKS))
    for backend in ["gloo", "cpu:gloo"]:
        assert_sums(dist.new_group(backend=backend), range(RANKS), "cpu")


def check_ddp_on_a_subgroup():
    """Its calls come from C++."""
    group = dist.new_group([0, 2])
    if RANK != 1:
        layer = torch.nn.Linear(4, 1, bias=False, device=DEVICE)
        layer.weight.data.copy_(values(RANK, 4))
        model = DistributedDataParallel(layer, process_group=group)
        model(values(RANK, 4)).backward()
        assert_equal(layer.weight.data[0], values(0, 4))
        assert_equal(layer.weight.grad[0], of_all(4, ranks=[0, 2]).mean(0))


def check_cpu_tensors_work_beside_a_gpus():
    assert_sums(None, range(RANKS), "cpu")


def check_ranks_leave_a_group_one_by_one_and_its_room_is_used_again():
    import symheap.pytorch

    if not TELLS_OF_THE_END:
        raise SkipTest(f"in PyTorch {torch.__version__}")
    world, places = symheap.pytorch.communicator(), set()
    for is_aborted in [True, False, False]:
        group = dist.new_group()
        assert_sums(group, range(RANKS))
        meet()
        for rank in range(RANKS):
            if rank == RANK:
                group.abort() if is_aborted else dist.destroy_process_group(group)
            meet()
        with raises("ClosedError", "destroyed"):
            group.barrier()
        # Too large for the holes between workspaces, so it shows where those end.
        probe = world.empty(16 << 20, torch.uint8)
        places.add(probe.data_ptr())
        world.free(probe)
    assert len(places) < 3, places
