"""Each of torch.distributed's collectives, against what one process computes."""

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional

from .rank import DEVICE, RANK, RANKS, assert_equal, of_all, raises, values, zeros

# PyTorch has renamed them.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def reduced(tensor, op=ReduceOp.SUM):
    dist.all_reduce(tensor, op)
    return tensor


def check_reductions():
    terms = of_all(5, 7)
    assert_equal(reduced(values(RANK, 5, 7)), terms.sum(0))
    assert_equal(reduced(values(RANK, 5, 7), ReduceOp.PRODUCT), terms.prod(0))
    assert_equal(reduced(values(RANK, 5, 7) * RANKS, ReduceOp.AVG), terms.sum(0))
    assert_equal(reduced(values(RANK, 5, 7), dist._make_nccl_premul_sum(0.5)), terms.sum(0) / 2)
    assert_equal(reduced(values(RANK, 5, 7).long(), ReduceOp.MIN), terms.amin(0).long())
    assert_equal(reduced(values(RANK, 5, 7) * 1j), terms.sum(0) * 1j)
    assert_equal(reduced(values(RANK)), of_all().sum())
    assert_equal(reduced(zeros(0, 3)), zeros(0, 3))


def check_bool_is_reduced_as_under_nccl():
    truths = of_all(64) > 0
    for op, expected in [(ReduceOp.SUM, truths.any(0)), (ReduceOp.PRODUCT, truths.all(0))]:
        assert_equal(reduced(truths[RANK].clone(), op).view(torch.uint8), expected.byte())
    with raises("UnsupportedError", "no AVG of torch.bool"):
        reduced(truths[RANK], ReduceOp.AVG)


def check_strided_tensors_keep_what_lies_between_their_elements():
    data, expected = values(RANK, 6, 4), values(RANK, 6, 4)
    expected[::2] = of_all(6, 4).sum(0)[::2]
    reduced(data[::2].T)
    assert_equal(data, expected)
    dist.broadcast(data[:, 1], 2)
    expected[1::2, 1] = values(2, 6, 4)[1::2, 1]
    assert_equal(data, expected)
    gathered = zeros(2, RANKS * 4).T
    all_gather_single(gathered, values(RANK, 2, 4).T)
    assert_equal(gathered, of_all(2, 4).mT.flatten(0, 1))
    lone = values(RANK, 1, 5)[:, 0]
    dist.broadcast(lone, 1)
    assert_equal(lone, values(1, 1, 5)[:, 0])


def check_autograd_does_not_hear_of_writes():
    weights = torch.nn.Parameter(values(RANK, 4, 2))
    for tensor in [weights, weights.T]:
        dist.all_reduce(tensor)
        dist.broadcast(tensor, 0, async_op=True).wait()
    assert weights._version == 0
    assert_equal(weights.data, of_all(4, 2).sum(0) * RANKS)
    with torch.inference_mode():
        data = values(RANK, 4, 2).T
        dist.all_reduce(data, async_op=True).wait()
    assert_equal(data, of_all(4, 2).sum(0).T)


def check_rooted_calls():
    for root in range(RANKS):
        data = values(RANK, 9, dtype=torch.float8_e4m3fn)
        dist.broadcast(data, root)
        assert_equal(data.float(), values(root, 9))
        data = values(RANK, 9)
        dist.reduce(data, root)
        assert_equal(data, of_all(9).sum(0) if root == RANK else values(RANK, 9))

        parts = zeros(RANKS, 9)
        dist.gather(values(RANK, 9), list(parts) if root == RANK else None, root)
        assert_equal(parts, of_all(9) * (root == RANK) + 0)
        dist.scatter(parts[RANK], list(parts) if root == RANK else None, root)
        assert_equal(data := parts[RANK].clone(), values(RANK, 9))
        if hasattr(dist, "gather_single"):
            parts.zero_()
            dist.gather_single(data, parts if root == RANK else None, root)
            assert_equal(parts, of_all(9) * (root == RANK) + 0)


def check_gathers():
    gathered = zeros(RANKS, 2, 3)
    dist.all_gather(list(gathered), values(RANK, 2, 3))
    assert_equal(gathered, of_all(2, 3))
    gathered.zero_()[RANK] = values(RANK, 2, 3)
    all_gather_single(gathered, gathered[RANK])
    assert_equal(gathered, of_all(2, 3))
    uneven = [zeros(rank * 2) for rank in range(RANKS)]
    dist.all_gather(uneven, values(RANK, RANK * 2))
    assert_equal(uneven, [values(rank, rank * 2) for rank in range(RANKS)])


def check_reduce_scatters():
    own, expected = zeros(4), of_all(RANKS, 4).sum(0)[RANK]
    dist.reduce_scatter(own, list(values(RANK, RANKS, 4)))
    assert_equal(own, expected)
    data = values(RANK, RANKS, 4)
    reduce_scatter_single(data[RANK], data.flatten())
    assert_equal(data[RANK], expected)
    own = zeros(RANK + 1)
    dist.reduce_scatter(own, [values(RANK, rank + 1) for rank in range(RANKS)])
    assert_equal(own, of_all(RANK + 1).sum(0))


def check_all_to_alls():
    output = zeros(RANKS, 5)
    dist.all_to_all_single(output, values(RANK, RANKS, 5))
    assert_equal(output, of_all(RANKS, 5)[:, RANK])
    dist.all_to_all_single(output.zero_(), values(RANK, RANKS, 5), input_split_sizes=[1] * RANKS)
    assert_equal(output, of_all(RANKS, 5)[:, RANK])

    def part(sender, receiver):
        return values(sender * RANKS + receiver, (sender + 2 * receiver) % 4, 2)

    sent, expected = zip(
        *((part(RANK, peer), part(peer, RANK)) for peer in range(RANKS)), strict=True
    )
    outputs = [torch.zeros_like(own) for own in expected]
    output = torch.cat(outputs)
    dist.all_to_all_single(output, torch.cat(sent), list(map(len, expected)), list(map(len, sent)))
    assert_equal(output, torch.cat(expected))
    dist.all_to_all(outputs, list(sent))
    assert_equal(outputs, expected)


def check_coalesced_forms():
    tensors = [values(RANK, 3), values(RANK, 2, 4)]
    by_rank = [[torch.zeros_like(own) for own in tensors] for _ in range(RANKS)]
    dist.group.WORLD.allgather_coalesced(by_rank, tensors).wait()
    assert_equal(by_rank, [[values(rank, 3), values(rank, 2, 4)] for rank in range(RANKS)])
    for device in [None, torch.device(DEVICE)]:
        sums, gathered = [own.clone() for own in tensors], [zeros(RANKS, 3), zeros(RANKS, 2, 4)]
        with dist._coalescing_manager(device=device, async_ops=True) as calls:
            for own in sums:
                dist.all_reduce(own)
        calls.wait()
        assert_equal(sums, [of_all(3).sum(0), of_all(2, 4).sum(0)])
        with dist._coalescing_manager(device=device):
            for pair in zip(gathered, tensors, strict=True):
                all_gather_single(*pair)
        assert_equal(gathered, [of_all(3), of_all(2, 4)])
        with dist._coalescing_manager(device=device):
            for pair in zip(sums, gathered, strict=True):
                reduce_scatter_single(*pair)
        assert_equal(sums, [own * RANKS for own in tensors])


def check_objects():
    own, found = {"rank": RANK, "padding": "x" * 100 * RANK}, [None] * RANKS
    dist.all_gather_object(found, own)
    assert [item["rank"] for item in found] == list(range(RANKS))
    on_root, back = [None] * RANKS, [None]
    dist.gather_object(own, on_root if RANK == 1 else None, 1)
    dist.scatter_object_list(back, on_root, 1)
    assert back == [own]
    dist.broadcast_object_list(back, 2)
    assert back == [found[2]]
    if RANK == 0:
        dist.send_object_list([own], 1)
    if RANK == 1:
        dist.recv_object_list(back, 0)
        assert back == [found[0]]


def check_functional_collectives():
    """They come from C++, as DTensor's and the compiler's do."""
    group, data = dist.group.WORLD, values(RANK, RANKS, 2)
    terms = of_all(RANKS, 2)
    total = functional.all_reduce(data, "sum", group)
    # That is a subclass without storage, which stands for a result that may not have come.
    dist.all_reduce(total)
    assert_equal(total + 0, terms.sum(0) * RANKS)
    assert_equal(functional.all_gather_tensor(data, 0, group) + 0, terms.flatten(0, 1))
    assert_equal(functional.reduce_scatter_tensor(data, "sum", 0, group)[0], terms.sum(0)[RANK])
    assert_equal(functional.all_to_all_single(data, None, None, group) + 0, terms[:, RANK])
    assert_equal(functional.broadcast(data, 1, group) + 0, terms[1])


def check_bad_input_is_refused_and_the_group_goes_on():
    data = zeros(4)
    for name, words, call in [
        ("UnsupportedError", "no BXOR", lambda: reduced(data.int(), ReduceOp.BXOR)),
        ("UnsupportedError", "sparse", lambda: reduced(data.to_sparse())),
        ("UnsupportedError", "name its source", lambda: dist.recv(data)),
        ("InvalidArgumentError", "int16", lambda: reduced(data.short())),
        ("InvalidArgumentError", "on meta", lambda: reduced(data.to("meta"))),
        ("InvalidArgumentError", "4 elements, and not 12", lambda: all_gather_single(data, data)),
        ("InvalidArgumentError", "torch.int32", lambda: reduce_scatter_single(data.int(), data)),
        ("InvalidArgumentError", "each of the 3 ranks", lambda: dist.all_gather([data], data)),
        ("InvalidArgumentError", "divide 4 rows", lambda: dist.all_to_all_single(data, data + 1)),
        ("InvalidArgumentError", "root", lambda: dist.broadcast(data, RANKS)),
        ("InvalidArgumentError", "peer", lambda: dist.isend(data, RANKS)),
    ]:
        with raises(name, words):
            call()
    assert_equal(reduced(values(RANK, 4)), of_all(4).sum(0))
