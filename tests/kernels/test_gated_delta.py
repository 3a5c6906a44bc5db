from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize
from torch.testing import assert_close

from tiercel.kernels.checks import packed_positions, worst_error
from tiercel.kernels.gated_delta import gated_delta, gated_delta_from, gated_delta_reference

pytestmark = pytest.mark.slow


def drawn(time, batch, heads, copies, key_size, value_size, log_rate, document=50):
    torch.manual_seed(time)
    q, k = normalize(torch.randn(2, time, batch, heads, key_size), dim=-1)
    v = torch.randn(time, batch, heads * copies, value_size)
    a, b = torch.randn(2, time, batch, heads * copies)
    opens = packed_positions(time, batch, torch.default_generator, document) == 0
    return [q, k, v, -(a + log_rate).exp(), b.sigmoid()], opens


def in_chunks(*inputs, opens):
    return gated_delta_from(None, *inputs, opens)[0]


@pytest.mark.parametrize("form", [gated_delta, in_chunks])
@settings(max_examples=20)
@given(
    time=st.sampled_from([1, 2, 31, 32, 33, 64, 65, 130]),
    sizes=st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 2), st.integers(1, 70), st.integers(1, 70)),
    log_rate=st.sampled_from([-8, -2, 2]),
    document=st.sampled_from([2, 50, 10**6]),
)
def test_each_form_gives_the_references_output_and_gradients(form, time, sizes, log_rate, document):
    inputs, opens = drawn(time, *sizes, log_rate, document)
    assert worst_error(partial(form, opens=opens), partial(gated_delta_reference, opens=opens), inputs) < 1e-4


def test_the_decays_gradient_stays_accurate_over_a_long_sequence():
    """Its sum over time is what `A_log` gets, and there a running sum's errors would add up."""
    (q, k, v, g, beta), opens = drawn(4096, 1, 1, 1, 16, 16, -1, 10**6)
    found = []
    for form, dtype in ((gated_delta, torch.float32), (in_chunks, torch.float64)):
        rate = torch.ones((), dtype=dtype, requires_grad=True)
        output = form(q.to(dtype), k.to(dtype), v.to(dtype), rate * g, beta.to(dtype), opens=opens)
        found += torch.autograd.grad((output * v.flip(0)).sum(), rate)
    assert found[0].item() == pytest.approx(found[1].item(), rel=1e-5, abs=1e-4)


def test_a_state_continues_a_sequence():
    inputs, opens = drawn(150, 2, 2, 2, 8, 12, -3)
    first, state = gated_delta_from(None, *(x[:70] for x in inputs), opens[:70])
    second, _ = gated_delta_from(state, *(x[70:] for x in inputs), opens[70:])
    assert_close(torch.cat([first, second]), gated_delta_reference(*inputs, opens))
