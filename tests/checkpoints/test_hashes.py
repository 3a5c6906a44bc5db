import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tiercel.checkpoints.hashes import state_hashes
from tiercel.checkpoints.interval import SaveCost, seconds_between_saves
from tiercel.checkpoints.tensors import hash_part
from tiercel.distributed.placement import Shard, cut, whole_shard


def hashes(**tensors):
    return state_hashes([hash_part(whole_shard(name.replace("_", "."), each) for name, each in tensors.items())])


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 50


@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8]),
    st.integers(1, 20),
    st.data(),
)
def test_no_sharding_changes_the_hash(shape, dtype, elements, data):
    whole, dim = drawn(*shape).to(dtype), data.draw(st.integers(0, len(shape) - 1))
    parts = []
    for start in range(0, shape[dim], 2):
        offset = tuple(start if each == dim else 0 for each in range(len(shape)))
        box = whole.narrow(dim, start, min(2, shape[dim] - start)).contiguous()
        parts += [hash_part([shard]) for shard in cut(Shard("weights.a", box, tuple(shape), offset), elements)]
    assert state_hashes(parts[::-1]) == hashes(weights_a=whole)


def test_a_changed_or_moved_element_changes_it():
    a, b = drawn(2, 4, 4)
    changed = [a.T.contiguous(), a.flip(0), a.flip(1), a.view(2, 8), -a]
    for bit in range(31):
        changed.append(a.clone())
        changed[-1].view(torch.int32)[1, 2] ^= 1 << bit
    found = [hashes(weights_a=each, weights_b=b) for each in (a, *changed)] + [hashes(weights_a=b, weights_b=a)]
    assert len({each.weights_hash for each in found}) == len(found)


def test_the_optimizers_state_has_its_own_hash():
    a, b = drawn(2, 4)
    first, second = hashes(weights_a=a, momentum_a=a), hashes(weights_a=a, momentum_a=b)
    assert first.weights_hash == second.weights_hash
    assert first.optimizer_hash != second.optimizer_hash


@pytest.mark.parametrize(
    ("setting", "cost", "expected"),
    [
        (None, None, math.inf),
        (5.0, SaveCost(10, 100), 5),
        ("auto", None, 60),
        ("auto", SaveCost(0.01, 0.5), 60),
        ("auto", SaveCost(0.75, 3), 150),
        ("auto", SaveCost(0.1, 40), 400),
        ("auto", SaveCost(30, 600), 900),
    ],
)
def test_the_time_between_saves_follows_their_cost(setting, cost, expected):
    assert seconds_between_saves(setting, cost) == pytest.approx(expected)
