from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiercel.ray_cluster.capacity import nodes_for
from tiercel.spec.costs import layer_types, multiplications_by_type
from tiercel.spec.model import ModelSpec
from tiercel.spec.moe import MoESpec
from tiercel.spec.stages import best_stages, divide_layers


@given(st.integers(4, 9), st.integers(1, 4), st.sampled_from([1, 300, 2000, 50_000]), st.integers(1, 3))
def test_no_other_division_has_a_shorter_longest_chunk(layers, stages, vocabulary, every):
    model = ModelSpec(num_layers=layers, hidden_size=32, num_attention_heads=2, vocab_size=vocabulary)
    moe = MoESpec(num_experts=4, layer_freq=every)
    found = divide_layers(model, moe, 64, stages)
    types = layer_types(model.block_pattern, model.num_layers, moe.layers(model))
    costs = [*(round(multiplications_by_type(model, moe, 64)[layer]) for layer in types), 32 * vocabulary]
    divisions = (pairwise([0, *cuts, layers + 1]) for cuts in combinations(range(1, layers + 1), stages - 1))
    assert max(found.work) == min(max(sum(costs[start:stop]) for start, stop in each) for each in divisions)
    assert [layer for chunk in found.chunks for layer in chunk] == list(range(layers))
    assert all(found.chunks[:-1])


def test_a_head_that_is_ten_layers_work_gets_a_stage_to_itself():
    stages = best_stages(ModelSpec.parse({"preset": "griffin-1.3b"}), None, 4096, 4, 10**4)
    assert list(map(len, stages.chunks)) == [6, 9, 9, 0]
    assert stages.busy_share(10**4) == pytest.approx(0.85, abs=0.02)


def test_stages_are_interleaved_only_where_their_bubble_matters():
    model = ModelSpec.parse({"preset": "griffin-1.3b", "num_layers": 47, "vocab_size": 25_000})
    assert [best_stages(model, None, 4096, 4, count).interleave for count in (1, 8, 512)] == [1, 4, 1]


@pytest.mark.parametrize(
    ("workers", "group", "room", "expected"),
    [
        (8, 4, {"a": 5, "b": 3, "c": 4}, "aaaacccc"),
        (4, 4, {"a": 8, "b": 5}, "bbbb"),
        (8, 4, {"a": 5, "b": 3}, ""),
    ],
)
def test_a_group_stays_on_one_node(workers, group, room, expected):
    assert "".join(nodes_for(workers, group, room)) == expected
