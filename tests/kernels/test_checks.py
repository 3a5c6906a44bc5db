import pytest
import torch

from tiercel.kernels.checks import TOLERANCES, kernel_checks, worst_error


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_the_doctors_checks_pass(device, dtype):
    errors = {name: measure() for name, measure in kernel_checks(torch.device(device), dtype).items()}
    assert max(errors.values()) <= TOLERANCES[dtype], errors


@pytest.mark.parametrize("wrong", [lambda x: x * 1.01, lambda x: x + 0.01 * (x - x.detach()), lambda x: x * torch.nan])
def test_the_comparison_notices_a_wrong_output_or_gradient(wrong):
    assert worst_error(wrong, lambda x: x, [torch.randn(9)]) > 1e-3
