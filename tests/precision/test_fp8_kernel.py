import pytest
import torch
from torch.testing import assert_close

from tiercel.kernels.fp8 import INPUT, Quantizer, fp8_linear

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def rounded(tensor, dtype, margin):
    scale = torch.finfo(dtype).max / 2**margin / tensor.abs().max()
    return (tensor * scale).to(dtype).float() / scale


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("emulated", [True, False])
@pytest.mark.parametrize(("gradient_type", "margin", "wgrad"), [(E4M3, 0, True), (E5M2, 2, True), (E5M2, 0, False)])
@pytest.mark.parametrize("rows", [[21], [5, 0, 16], [7, 7, 7]])
def test_matmuls_and_gradients_are_those_of_the_rounded_operands(device, emulated, gradient_type, margin, wgrad, rows):
    torch.manual_seed(0)
    x, weight, grad = (torch.randn(shape).to(device) for shape in ((21, 40), (len(rows), 24, 40), (21, 24)))
    x8, w8, g8 = rounded(x, E4M3, margin), rounded(weight, E4M3, margin), rounded(grad, gradient_type, margin)
    by_row = w8.repeat_interleave(torch.tensor(rows, device=device), dim=0)
    pairs = zip((g8 if wgrad else grad).split(rows), (x8 if wgrad else x).split(rows), strict=True)
    expected = (
        torch.einsum("ri,roi->ro", x8, by_row),
        torch.einsum("ro,roi->ri", g8, by_row),
        torch.stack([g.T @ a for g, a in pairs]),
    )
    inputs = (x.requires_grad_(), weight.requires_grad_())
    output = fp8_linear(*inputs, Quantizer(gradient_type, margin), rows, wgrad=wgrad, is_emulated=emulated)
    tolerance = 1e-4 if device == "cpu" else 1e-2  # FP8 tensor cores accumulate in fewer than 32 bits
    assert_close((output, *torch.autograd.grad(output, inputs, grad)), expected, atol=tolerance, rtol=tolerance)


def test_a_delayed_scale_saturates_records_and_hides_no_overflow():
    quantize = Quantizer(E5M2, amax=torch.tensor([2.0, 0, 0]), seen=torch.zeros(3))
    values, _, factor = quantize(torch.tensor([[[1.0, -8.0]]]), INPUT)
    assert (values.float() * factor).flatten().tolist() == pytest.approx([1, -2])
    assert quantize(torch.tensor([[[torch.inf]]]), INPUT).factor.isnan()
    assert quantize.seen.tolist() == [8, 0, 0]


def test_zeros_stay_zeros():
    assert not fp8_linear(torch.zeros(3, 4), torch.ones(2, 4), Quantizer(E5M2)).any()
