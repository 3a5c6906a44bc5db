import math
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from tiercel.data.order import Blend, shuffled


def test_the_order_is_the_one_that_stored_runs_rely_on():
    assert [shuffled(position, 10, 1234) for position in range(20)] == [
        1,
        0,
        2,
        3,
        6,
        5,
        4,
        9,
        7,
        8,
        4,
        5,
        1,
        8,
        6,
        9,
        3,
        0,
        2,
        7,
    ]
    assert [shuffled(position, 10**10, 7, source=2) for position in (0, 1, 10**15)] == [
        2792408973,
        1867147860,
        7434411946,
    ]
    assert [Blend([0.5, 0.3, 0.2]).locate(position)[0] for position in range(10)] == [2, 0, 1, 0, 2, 0, 1, 0, 1, 0]


@given(st.integers(1, 300), st.integers(0, 2**63 - 1), st.integers(0, 10**9))
def test_each_epoch_holds_every_sample_once(size, seed, epoch):
    assert sorted(shuffled(epoch * size + index, size, seed) for index in range(size)) == list(range(size))


def test_seed_source_and_epoch_each_change_the_order():
    variants = [(0, 1, 0), (0, 2, 0), (0, 1, 1), (50, 1, 0)]
    orders = {tuple(shuffled(first + n, 50, seed, source) for n in range(50)) for first, seed, source in variants}
    assert len(orders) == len(variants)


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=9))
def test_a_blend_keeps_its_weights_at_every_point(weights):
    blend, drawn = Blend(weights), Counter()
    depth = math.ceil(math.log2(len(weights)))
    for position in range(200):
        for source, weight in enumerate(weights):
            assert blend.drawn_from(source, position) == drawn[source]
            assert abs(drawn[source] - position * weight / sum(weights)) <= depth + 1e-9
        source, before = blend.locate(position)
        assert before == drawn[source]
        drawn[source] += 1
