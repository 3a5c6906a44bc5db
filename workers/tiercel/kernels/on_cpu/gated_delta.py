"""The gated delta rule, token by token on tiles of the state that stay in the first-level cache. Threads divide heads.

That is half the arithmetic of the form with matmuls, and makes no temporaries. The backward pass keeps no states: it
sweeps the state's gradient backwards, and then the state forwards again. The decay's gradient is a running sum, which
starts afresh in each chunk so that its rounding errors do not grow with the sequence.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import prange
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor
from torch.nn.functional import pad

from tiercel.kernels.on_cpu.common import Array, f32, launch, parallel, serial, vector_sum

_TILE = 32  # columns of the state, whose running sums fit in registers
_CHUNK = 32  # tokens
_LEAST_LOG_DECAY = -25
_NEGLIGIBLE = 1e-25  # a gradient that decays further would become denormal, and slow to multiply


@intrinsic
def _sweep(_context: Any, tile: Any, decay: Any, writes: Any, reads: Any) -> Any:
    """Decay a tile [rows, _TILE], add the outer product of each (column, row) in `writes`, and read it, in one pass.

    Each (column, out) in `reads` sets `out` to column @ tile. Numba's own loops would keep those sums in memory.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, lane = ir.VectorType(ir.FloatType(), _TILE), ir.IntType(32)
        name = f"llvm.fma.v{_TILE}f32"
        fma = cgutils.get_or_insert_function(builder.module, ir.FunctionType(vector, [vector] * 3), name)

        def pairs(place: int) -> list[list[Any]]:
            """Give the data pointers of an argument's pairs of arrays."""
            found = []
            for types, pair in zip(signature.args[place], cgutils.unpack_tuple(builder, args[place]), strict=True):
                arrays = zip(types, cgutils.unpack_tuple(builder, pair), strict=True)
                found.append([context.make_array(kind)(context, builder, array).data for kind, array in arrays])
            return found

        def as_vectors(pointer: Any) -> Any:
            return builder.bitcast(pointer, vector.as_pointer())

        def broadcast(scalar: Any) -> Any:
            first = builder.insert_element(vector(ir.Undefined), scalar, lane(0))
            return builder.shuffle_vector(first, first, ir.VectorType(lane, _TILE)(None))

        state, factor = context.make_array(signature.args[0])(context, builder, args[0]), broadcast(args[1])
        written = [(column, builder.load(as_vectors(row), align=4)) for column, row in pairs(2)]
        read = [(column, out, cgutils.alloca_once_value(builder, vector(None))) for column, out in pairs(3)]
        with cgutils.for_range(builder, builder.extract_value(state.shape, 0)) as loop:
            place = builder.gep(as_vectors(state.data), [loop.index])
            values = builder.fmul(builder.load(place, align=4), factor)
            for column, row in written:
                values = builder.call(fma, [broadcast(builder.load(builder.gep(column, [loop.index]))), row, values])
            builder.store(values, place, align=4)
            for column, _, total in read:
                weight = broadcast(builder.load(builder.gep(column, [loop.index])))
                builder.store(builder.call(fma, [weight, values, builder.load(total)]), total)
        for _, out, total in read:
            builder.store(builder.load(total), as_vectors(out), align=4)
        return context.get_dummy_value()

    return numba.void(tile, numba.float32, writes, reads), generate


@serial
def _new_tile(rows: int) -> Array:
    """Allocate a tile of zeros on a cache line's border."""
    memory = np.zeros(rows * _TILE + 16, np.float32)
    start = np.int64(-memory.ctypes.data % 64 // 4)
    return memory[start : start + rows * _TILE].reshape(rows, _TILE)


# Below, each array is one head's: q and k [time, key size], v [time, value size], decay and beta [time].


@serial
def _forward_head(q: Array, k: Array, v: Array, decay: Array, beta: Array, out: Array, errors: Array) -> None:
    predicted, written = np.empty(_TILE, np.float32), np.empty(_TILE, np.float32)
    for low in range(0, v.shape[1], _TILE):
        state = _new_tile(k.shape[1])
        predicted[:] = 0
        for t in range(len(v)):
            value, error, own_decay, own_beta = v[t, low:], errors[t, low:], decay[t], beta[t]
            for w in range(_TILE):
                error[w] = value[w] - own_decay * predicted[w]
                written[w] = own_beta * error[w]
            following = k[min(t + 1, len(v) - 1)]
            _sweep(state, own_decay, ((k[t], written),), ((q[t], out[t, low:]), (following, predicted)))


@serial
def _drop_negligible(tile: Array) -> None:
    values = tile.reshape(-1)
    for index in range(len(values)):
        values[index] = f32(0) if abs(values[index]) < f32(_NEGLIGIBLE) else values[index]


@serial
def _differentiate_writes(q: Array, k: Array, decay: Array, beta: Array, grad: Array, d_written: Array) -> None:
    """Find the gradient of what each token writes, by sweeping the state's gradient [key size, value size] back."""
    last, erased = len(k) - 1, np.empty(_TILE, np.float32)
    for low in range(0, grad.shape[1], _TILE):
        d_state = _new_tile(k.shape[1])
        erased[:] = 0
        for t in range(last, -1, -1):
            after, own = min(t + 1, last), d_written[t, low:]
            _sweep(d_state, decay[after], ((k[after], erased), (q[t], grad[t, low:])), ((k[t], own),))
            factor = -decay[t] * beta[t]
            for w in range(_TILE):
                erased[w] = factor * own[w]
            if t % _CHUNK == 0:
                _drop_negligible(d_state)


@serial
def _differentiate_keys(
    q: Array, k: Array, decay: Array, written: Array, erased: Array, grad: Array, found: Array, anchors: Array
) -> None:
    """Sweep the transposed state and its gradient. `erased` is the gradient of a token's read with its key.

    `found` [3, time, key size] gets the gradients of the query, of the key as it writes, and of the key as it reads.
    `anchors` gets the inner product of the state and its gradient at each chunk's last token.
    """
    last, rows = len(k) - 1, grad.shape[1]
    saved = np.empty((len(anchors), rows, _TILE), np.float32)
    for low in range(0, k.shape[1], _TILE):
        d_state = _new_tile(rows)
        for t in range(last, -1, -1):  # `erased` ends with a row of zeros
            writes = ((erased[t + 1], k[min(t + 1, last), low:]), (grad[t], q[t, low:]))
            _sweep(d_state, decay[min(t + 1, last)], writes, ((written[t], found[1, t, low:]),))
            if t == last or t % _CHUNK == _CHUNK - 1:
                _drop_negligible(d_state)
                saved[t // _CHUNK] = d_state
        state = _new_tile(rows)
        for t in range(last + 1):
            reads = ((grad[t], found[0, t, low:]), (erased[t + 1], found[2, t + 1, low:]))
            _sweep(state, decay[t], ((written[t], k[t, low:]),), reads)
            if t == last or t % _CHUNK == _CHUNK - 1:
                anchors[t // _CHUNK] += vector_sum((saved[t // _CHUNK] * state).reshape(-1))


@serial
def _dot(a: Array, b: Array, lanes: Array) -> Any:
    lanes[:] = 0
    for low in range(0, len(a), _TILE):
        left, right = a[low:], b[low:]
        for w in range(_TILE):
            lanes[w] += left[w] * right[w]
    return vector_sum(lanes)


@serial
def _backward_head(
    q: Array, k: Array, decay: Array, beta: Array, errors: Array, grad: Array, d_qk: Array, d_v: Array, d_gates: Array
) -> None:
    """Fill d_qk [2, time, key size], d_v, and d_gates [2, time] with the gradients of g and of beta."""
    time, lanes = len(k), np.empty(_TILE, np.float32)
    _differentiate_writes(q, k, decay, beta, grad, d_v)
    written, erased = np.empty_like(errors), np.zeros((time + 1, errors.shape[1]), np.float32)
    for t in range(time):
        d_gates[1, t] = _dot(d_v[t], errors[t], lanes)
        own_decay, own_beta = decay[t], beta[t]
        for w in range(errors.shape[1]):
            written[t, w] = own_beta * errors[t, w]
            d_v[t, w] *= own_beta
            erased[t, w] = -own_decay * d_v[t, w]

    found, anchors = np.empty((3, time + 1, k.shape[1]), np.float32), np.zeros(-(-time // _CHUNK), np.float32)
    found[2, 0] = 0
    _differentiate_keys(q, k, decay, written, erased, grad, found, anchors)
    total = f32(0)
    for t in range(time - 1, -1, -1):
        if t == time - 1 or t % _CHUNK == _CHUNK - 1:
            total = anchors[t // _CHUNK]
        else:
            total += _dot(q[t], found[0, t], lanes)
        for w in range(k.shape[1]):
            d_qk[0, t, w], d_qk[1, t, w] = found[0, t, w], found[2, t, w] + found[1, t, w]
            found[2, t, w] -= found[1, t, w]
        total += _dot(k[t], found[2, t], lanes)
        d_gates[0, t] = total


@parallel
def _forward(q: Array, k: Array, v: Array, decay: Array, beta: Array, out: Array, errors: Array) -> None:
    for h in prange(len(q)):
        _forward_head(q[h], k[h], v[h], decay[h], beta[h], out[h], errors[h])


@parallel
def _backward(
    q: Array, k: Array, decay: Array, beta: Array, errors: Array, grad: Array, d_qk: Array, d_v: Array, d_gates: Array
) -> None:
    for h in prange(len(q)):
        _backward_head(q[h], k[h], decay[h], beta[h], errors[h], grad[h], d_qk[h], d_v[h], d_gates[h])


def _by_head(x: Tensor) -> Tensor:
    """Turn [time, batch, heads, ...] into [batch * heads, time, ...] in fp32, with a head's size in whole tiles."""
    if x.ndim == 4 and x.shape[3] % _TILE:
        x = pad(x, (0, -x.shape[3] % _TILE))
    return x.movedim(0, 2).to(torch.float32, memory_format=torch.contiguous_format).contiguous().flatten(0, 1)


def _decay(g: Tensor) -> Tensor:
    """Give exp(g), and zero where that is too small to matter beside a token's own write."""
    return g.exp().masked_fill_(g < _LEAST_LOG_DECAY, 0)


def _like(found: Tensor, x: Tensor) -> Tensor:
    """Undo `_by_head`, giving the shape and the dtype of `x`."""
    found = found.unflatten(0, x.shape[1:3]).movedim(2, 0)
    return x.new_empty(x.shape).copy_(found[..., : x.shape[-1]])


def forward(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> list[Tensor]:
    """Give the output, and each token's error: its value less what the state predicts for its key."""
    inputs = [_by_head(x) for x in (q, k, v, _decay(g), beta)]
    out, errors = torch.empty_like(inputs[2]), torch.empty_like(inputs[2])
    launch(_forward, *inputs, out, errors)
    return [_like(out, v), errors]


def kept_like(v: Tensor) -> list[Tensor]:
    """Allocate what `forward` gives besides its output, for torch.compile."""
    time, batch, heads, size = v.shape
    return [v.new_empty(batch * heads, time, size + -size % _TILE, dtype=torch.float32)]


def backward(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, errors: Tensor, grad: Tensor) -> list[Tensor]:
    """Give the gradients of the five inputs."""
    inputs = [_by_head(x) for x in (q, k, _decay(g), beta)]
    heads, time, key_size = inputs[0].shape
    d_qk, d_gates = errors.new_empty(heads, 2, time, key_size), errors.new_empty(heads, 2, time)
    d_v = torch.empty_like(errors)
    launch(_backward, *inputs, errors, _by_head(grad), d_qk, d_v, d_gates)
    found = (*d_qk.unbind(1), d_v, *d_gates.unbind(1))
    return [_like(gradient, x) for gradient, x in zip(found, (q, k, v, g, beta), strict=True)]
