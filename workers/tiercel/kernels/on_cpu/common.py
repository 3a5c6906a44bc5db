"""How the CPU kernels are compiled and called, and their elementary functions."""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
f32 = np.float32  # a bare literal would widen the arithmetic to fp64

# No fast math. With it the rounding is the optimiser's choice, and a process that compiles a kernel runs other code
# than one that loads it from the cache, so a resumed job would drift from an uninterrupted one.
_OPTIONS = {"error_model": "numpy"}
inline = numba.njit(inline="always", **_OPTIONS)
serial = numba.njit(**_OPTIONS)
parallel = numba.njit(cache=True, nogil=True, parallel=True, **_OPTIONS)


def threads() -> int:
    """Give the number of threads for a kernel: torch's, as far as Numba has them."""
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


def launch(kernel: Callable[..., None], *arguments: object) -> None:
    """Call a kernel with tensors as NumPy arrays. They must be contiguous, and those that it writes fp32."""
    wanted = torch.get_num_threads()
    numba.set_num_threads(threads())
    if torch.get_num_threads() != wanted:  # the two share OpenMP, whose count Numba sets as it starts
        torch.set_num_threads(wanted)
    kernel(*(_as_array(value) if isinstance(value, Tensor) else value for value in arguments))


def _as_array(tensor: Tensor) -> Array:
    return (tensor.float() if tensor.is_floating_point() else tensor).detach().numpy()


@inline
def share(part: Any, parts: Any, width: Any) -> tuple[Any, Any]:
    """Give the range of one thread's channels, in whole cache lines.

    The bounds are unsigned, so that indexing needs no test for negative values.
    """
    size = -(-width // (16 * parts)) * 16
    return np.uint64(min(np.int64(part) * size, width)), np.uint64(min((np.int64(part) + 1) * size, width))


@intrinsic
def _float_from_bits(_context: Any, _bits: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], ir.FloatType())

    return numba.float32(numba.int32), generate


@intrinsic
def _fma(_context: Any, _a: Any, _b: Any, _c: Any) -> Any:
    """Compute a * b + c, rounded once."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.fma(*args)

    return numba.float32(numba.float32, numba.float32, numba.float32), generate


@numba.njit(forceinline=True, **_OPTIONS)
def exp_and_expm1(x: Any) -> tuple[Any, Any]:
    """Compute exp(x) and exp(x) - 1, to a few ulp. A call into libm would keep the loops from vectorising."""
    x = f32(-60) if x < f32(-60) else x  # far above the denormal numbers, which are slow to multiply
    x = f32(60) if x > f32(60) else x
    k = np.floor(_fma(x, f32(1 / math.log(2)), f32(0.5)))
    r = _fma(k, f32(0.693359375 - math.log(2)), _fma(k, f32(-0.693359375), x))  # ln 2 in two parts; |r| <= 0.35
    tail = _fma(r, _fma(r, _fma(r, f32(1 / 5040), f32(1 / 720)), f32(1 / 120)), f32(1 / 24))
    series = _fma(r * r, _fma(r, _fma(r, tail, f32(1 / 6)), f32(1 / 2)), r)
    power = _float_from_bits(np.int32((np.int32(k if k == k else f32(0)) + 127) << 23))
    return _fma(power, series, power), _fma(power, series, power - f32(1))


@inline
def sigmoid(x: Any) -> Any:
    """Compute the logistic function."""
    return f32(1) / (f32(1) + exp_and_expm1(-x)[0])


# Each activation is x sigmoid(a x + b x^3), with these a and b. GeLU's are those of its tanh form.
ACTIVATION_TERMS = {
    "gelu": (f32(math.sqrt(8 / math.pi)), f32(0.044715 * math.sqrt(8 / math.pi))),
    "silu": (f32(1), f32(0)),
}
_GELU_TERMS = ACTIVATION_TERMS["gelu"]


@inline
def activation_and_slope(x: Any, terms: Any) -> tuple[Any, Any]:
    """Compute one of those activations, and its derivative."""
    linear, cubic = terms
    opened = sigmoid(x * (linear + cubic * x * x))
    return x * opened, opened + x * opened * (f32(1) - opened) * (linear + f32(3) * cubic * x * x)


@inline
def gelu_and_slope(x: Any) -> tuple[Any, Any]:
    """Compute GeLU and its derivative."""
    return activation_and_slope(x, _GELU_TERMS)


@serial
def vector_sum(values: Array) -> Any:
    """Sum `values` pairwise, overwriting them. A sum from left to right would not vectorise."""
    count = len(values)
    while count > 1:
        half = count // 2
        count -= half
        lower, upper = values[:half], values[count : count + half]
        for index in range(half):
            lower[index] += upper[index]
    return values[0] if count else f32(0)
