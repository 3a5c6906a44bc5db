import math
from fractions import Fraction

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from tiercel.kernels.reproducible import BINS, ExactSums, bin_squares, bin_squares_reference, exact_norm

CPU = torch.device("cpu")


@pytest.fixture(scope="module", autouse=True)
def _process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def spread(count, seed, orders=6):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, generator=generator) * 10 ** (orders * torch.randn(count, generator=generator)).clamp(
        -44, 37
    )


@given(st.lists(st.floats(width=32), max_size=50), st.integers(0, 3000))
def test_the_kernel_bins_as_the_reference_does(values, more):
    x = torch.cat([torch.tensor(values), spread(more, more)])
    ours, theirs = torch.ones(2, BINS + 2, dtype=torch.int64)
    bin_squares(ours, x)
    bin_squares_reference(theirs, x)
    assert ours.equal(theirs)


@given(st.integers(0, 99), st.lists(st.integers(0, 5000), max_size=5), st.sampled_from([0, 1, 6]))
def test_the_norm_is_accurate_and_follows_no_border(seed, borders, orders):
    x = spread(5000, seed, orders)
    whole = exact_norm([x], CPU)
    assert whole.value == pytest.approx(x.double().norm().item(), rel=3e-7)
    assert exact_norm(x.tensor_split(sorted(borders))[::-1], CPU) == whole


@pytest.mark.parametrize("bit", range(32))
def test_any_flipped_bit_changes_the_hash(bit):
    x = spread(1000, 0)
    before = exact_norm([x], CPU).hash
    x.view(torch.int32)[x.abs().argmin()] ^= torch.tensor(1 << bit).to(torch.int32)
    assert exact_norm([x], CPU).hash != before


def test_flips_of_one_bit_in_different_elements_differ():
    patterns = spread(200, 0, 0).view(torch.int32)
    found = {exact_norm([(patterns ^ flips.int()).view(torch.float32)], CPU).hash for flips in torch.eye(200)}
    assert len(found) == 200


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_shows(value):
    x = torch.tensor([1.0, value])
    sums = ExactSums(1, device=CPU)
    sums.add(x, torch.zeros(2, dtype=torch.int64))
    assert not sums.totals().isfinite()
    assert exact_norm([x], CPU).value == math.inf


def test_exact_sums_follow_no_order_where_fp64_does():
    x, cells = spread(20_000, 1), torch.zeros(20_000, dtype=torch.int64)
    orders = [torch.randperm(len(x), generator=torch.Generator().manual_seed(seed)) for seed in range(8)]
    found = set()
    for order in orders:
        sums = ExactSums(1, device=CPU)
        sums.add(x[order], cells)
        found.add(sums.totals().item())
    assert len({x[order].double().cumsum(0)[-1].item() for order in orders}) > 1
    assert list(found) == [pytest.approx(float(sum(map(Fraction, x.tolist()))), rel=1e-15)]
