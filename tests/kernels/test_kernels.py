import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import ROOT
from tiercel.kernels import onednn
from tiercel.kernels.attention import BandedWindow, LastQueries, attention_reference, local_window
from tiercel.kernels.checks import packed_positions, worst_error
from tiercel.kernels.convolution import convolution, convolution_reference
from tiercel.kernels.cross_entropy import Head, cross_entropy_reference, summed_loss, token_losses
from tiercel.kernels.matmul import grouped_in_one_kernel, grouped_linear, grouped_linear_reference
from tiercel.kernels.onednn import onednn_linear
from tiercel.kernels.rglru import decay_rate, rglru, rglru_from, rglru_reference

TOLERANCE = 2e-5
times, batches = st.integers(1, 150), st.integers(1, 3)


def positions_for(time, batch, document=20):
    torch.manual_seed(time)
    return packed_positions(time, batch, torch.default_generator, document)


@given(times, batches, st.integers(1, 70), st.integers(1, 70), st.booleans(), st.booleans())
def test_onednn_linear(time, batch, inputs, outputs, has_bias, is_transposed):
    def through(multiply):
        def run(x, weight, bias=None):
            return multiply(x.transpose(0, 1) if is_transposed else x, weight.T if is_transposed else weight, bias)

        return run

    torch.manual_seed(time)
    weight = torch.randn((inputs, outputs) if is_transposed else (outputs, inputs))
    tensors = [torch.randn(time, batch, inputs), weight, torch.randn(outputs)][: 2 + has_bias]
    assert worst_error(through(onednn_linear), through(torch.nn.functional.linear), tensors) <= TOLERANCE


def test_the_widest_head_that_goes_through_onednn(monkeypatch):
    monkeypatch.setattr(onednn, "_IS_FASTER", True)
    torch.manual_seed(0)
    labels, inputs = torch.randint(8192, (300,)), [torch.randn(300, 64), torch.randn(8192, 64) / 8]
    kernel = partial(token_losses, labels=labels, head=Head(30.0, 8192))
    assert onednn.suits_onednn(*inputs)
    assert worst_error(kernel, partial(cross_entropy_reference, labels=labels, soft_cap=30.0), inputs) <= TOLERANCE


@given(times, batches, st.integers(1, 40), st.sampled_from([-18, -7, 0, 3]), st.booleans())
def test_rglru(time, batch, width, recurrent_param, opens_first):
    """At -18 the decay is so near 1 that the root's derivative is capped."""
    opens = positions_for(time, batch) == 0
    opens[0] = opens_first
    inputs = [
        *(2 * torch.randn(time, batch, width) for _ in range(4)),
        decay_rate(torch.randn(width) + recurrent_param),
    ]
    assert worst_error(partial(rglru, opens=opens), partial(rglru_reference, opens=opens), inputs) < TOLERANCE


@given(st.lists(st.integers(1, 20), min_size=1, max_size=4), batches, st.sampled_from([-18, -7, 3]))
def test_rglru_continues_from_its_state(lengths, batch, recurrent_param):
    opens, rate = positions_for(sum(lengths), batch) == 0, decay_rate(torch.randn(5) + recurrent_param)
    inputs, state, outputs = [2 * torch.randn(len(opens), batch, 5) for _ in range(4)], None, []
    for *parts, own in zip(*(tensor.split(lengths) for tensor in (*inputs, opens)), strict=True):
        output, state = rglru_from(state, *parts, rate, own)
        outputs.append(output)
    torch.testing.assert_close(torch.cat(outputs), rglru_reference(*inputs, rate, opens), atol=1e-4, rtol=1e-4)


def test_rglru_keeps_a_slow_decay_in_bf16():
    x, gate = torch.zeros(1001, 1, 1, dtype=torch.bfloat16), torch.full((1001, 1, 1), 30.0, dtype=torch.bfloat16)
    x[0] = 1
    states = rglru(x, gate, gate, gate, torch.tensor([0.999]).log(), torch.arange(1001)[:, None] == 0)
    assert states[-1].item() == pytest.approx(30 * 0.999**1000, rel=2**-8)


@pytest.mark.parametrize("poisoned", range(3))
def test_rglru_does_not_hide_nan(poisoned):
    inputs = [torch.randn(4, 1, 32) for _ in range(3)]
    inputs[poisoned][1, 0, 5] = torch.nan
    states = rglru(*inputs, torch.ones(4, 1, 32), -torch.ones(32), torch.arange(4)[:, None] == 0)
    assert states.isnan().nonzero().tolist() == [[1, 0, 5], [2, 0, 5], [3, 0, 5]]


@given(st.integers(1, 30), batches, st.integers(1, 9), st.integers(0, 2))
def test_convolution(time, batch, width, first_position):
    positions = positions_for(time, batch, document=4) + first_position
    kernels = (partial(kernel, positions=positions) for kernel in (convolution, convolution_reference))
    inputs = [torch.randn(time, batch, width), torch.randn(width, 4), torch.randn(width)]
    assert worst_error(*kernels, inputs) < TOLERANCE


@given(times, batches, st.integers(0, 70), st.sampled_from([1, 2, 4]), st.sampled_from([5, 500]), st.integers(0, 2))
def test_local_attention(time, batch, window, groups, document, first_position):
    positions = positions_for(time, batch, document) + first_position
    kernel = BandedWindow(positions, window, torch.float32).attend
    reference = partial(attention_reference, positions=positions, window=window)
    assert worst_error(kernel, reference, [torch.randn(time, batch, n, 8) for n in (4, groups, groups)]) < 1e-4


@given(
    times, st.integers(0, 90), st.sampled_from([0, 5, 70, None]), st.sampled_from([1, 2, 4]), st.sampled_from([9, 500])
)
def test_attention_with_earlier_keys_and_folded_heads(time, earlier, window, fold, document):
    earlier = min(earlier, 999 if window is None else window)
    positions = positions_for(earlier + time, 2, document)[earlier:]
    kernel = local_window(positions, window, torch.float32, 8, earlier, fold).attend
    reference = partial(attention_reference, positions=positions, window=999 if window is None else window)
    assert worst_error(kernel, reference, [torch.randn(time, 2, 8, 8), *torch.randn(2, earlier + time, 2, 2, 8)]) < 1e-4


@settings(max_examples=10)
@given(st.sampled_from([1, 70, 257, 600]), st.sampled_from([1, 2]), st.sampled_from([5, 5000]), st.integers(0, 2))
def test_global_attention(time, groups, document, first_position):
    positions = positions_for(time, 2, document) + first_position
    kernel = local_window(positions, None, torch.float32, 8).attend
    reference = partial(attention_reference, positions=positions, window=time)
    assert worst_error(kernel, reference, [torch.randn(time, 2, n, 8) for n in (2, groups, groups)]) < 1e-4


@given(times, st.integers(1, 9), st.integers(0, 70))
def test_the_last_queries_attend_as_in_the_whole(time, last, window):
    positions, (query, key, value) = positions_for(time, 2), (torch.randn(time, 2, n, 8) for n in (4, 2, 2))
    mixed = LastQueries(positions[-last:], time, window, torch.float32).attend(query[-last:], key, value)
    torch.testing.assert_close(mixed, attention_reference(query, key, value, positions, window)[-last:])


@settings(max_examples=20)
@given(st.integers(1, 200), st.sampled_from([3, 50, 40_000]), st.sampled_from([None, 2.0, 30.0]))
def test_cross_entropy(tokens, vocabulary, soft_cap):
    torch.manual_seed(tokens)
    labels = torch.randint(vocabulary, (tokens,)).masked_fill(torch.rand(tokens) < 0.1, -100)
    inputs, head = [torch.randn(tokens, 4), torch.randn(vocabulary, 4)], Head(soft_cap, vocabulary)
    reference = partial(cross_entropy_reference, labels=labels, soft_cap=soft_cap)
    cases = [
        (partial(token_losses, labels=labels, head=head), reference),
        (partial(summed_loss, labels=labels, head=head), lambda *x: reference(*x).sum()),
    ]
    for kernel, plain in cases:
        rounding = worst_error(plain, plain, inputs)  # what fp32 itself loses in a matmul over the vocabulary
        assert worst_error(kernel, plain, inputs) < TOLERANCE + rounding


@given(
    st.lists(st.integers(0, 20), min_size=1, max_size=5).filter(any),
    st.sampled_from([grouped_linear, grouped_in_one_kernel]),
)
def test_grouped_matmuls(rows, kernel):
    inputs = [torch.randn(sum(rows), 8), torch.randn(len(rows), 16, 8)]
    assert worst_error(partial(kernel, rows=rows), partial(grouped_linear_reference, rows=rows), inputs) < TOLERANCE


def test_an_empty_groups_gradient_is_zero_whatever_the_kernel_leaves_there(monkeypatch):
    """As on a B200, where torch does not write it."""
    grouped_mm, rows = torch.nn.functional.grouped_mm, [3, 0, 5, 0]

    def leaving_garbage(x, weight, offs):
        weight = weight.clone()
        weight.register_hook(lambda grad: grad.index_fill(0, torch.tensor([1, 3]), torch.nan))
        return grouped_mm(x, weight, offs=offs)

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", leaving_garbage)
    kernel, reference = (partial(each, rows=rows) for each in (grouped_in_one_kernel, grouped_linear_reference))
    assert worst_error(kernel, reference, [torch.randn(sum(rows), 8), torch.randn(len(rows), 16, 8)]) < TOLERANCE


class Footprint(TorchDispatchMode):
    """Counts the operations that run, and finds the largest tensor among their results."""

    operations = largest = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.operations += 1
        self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


def footprint(kernel, *shapes):
    inputs = [torch.rand(shape).neg().requires_grad_() for shape in shapes]
    with Footprint() as found:
        kernel(*inputs).sum().backward()
    return found


def test_rglru_runs_no_operation_per_time_step():
    def operations(time):
        opens = torch.zeros(time, 1, dtype=torch.bool)
        return footprint(partial(rglru, opens=opens), *[(time, 1, 4)] * 4, (4,)).operations

    assert operations(500) == operations(5)


def test_attention_grows_with_time_and_not_with_its_square():
    def largest(time):
        positions = torch.arange(time)[:, None]
        return footprint(BandedWindow(positions, 64, torch.float32).attend, *[(time, 1, 1, 8)] * 3).largest

    assert largest(4096) == 4 * largest(1024) < 4096 * 128


@pytest.mark.parametrize("loss", [token_losses, summed_loss])
def test_cross_entropy_never_holds_all_the_logits(loss):
    kernel = partial(loss, labels=torch.zeros(2048, dtype=torch.long), head=Head(30.0, 16_384))
    assert footprint(kernel, (2048, 4), (16_384, 4)).largest <= 2048 * 16_384 / 16


@pytest.mark.thorough
@pytest.mark.slow
def test_kernels_that_were_just_compiled_round_like_those_from_the_cache(tmp_path):
    command = [sys.executable, ROOT / "tests" / "kernels" / "print_bits.py"]
    env = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    compiled, cached = (subprocess.check_output(command, env=env, text=True).split() for _ in range(2))
    assert list(tmp_path.rglob("*.nbc"))
    assert len(compiled) == 8
    assert compiled == cached
