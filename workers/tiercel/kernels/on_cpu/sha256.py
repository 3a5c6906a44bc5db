"""SHA-256 whose state can travel between processes, which hashlib's cannot. FIPS 180-4 defines it."""

import struct
from bisect import bisect_right

import numba
import numpy as np
from numpy.typing import NDArray

_PRIMES = [n for n in range(2, 312) if all(n % divisor for divisor in range(2, n))]
_MASK = 2**32 - 1
_STATE = struct.Struct("<8qq64s")  # the words, the bytes so far, and those beyond the last whole block


def _fractions_of_roots(count: int, degree: int) -> list[int]:
    roots = (bisect_right(range(2**37), p << 32 * degree, key=lambda n: n**degree) - 1 for p in _PRIMES[:count])
    return [root & _MASK for root in roots]


_ROUND_KEYS = np.array(_fractions_of_roots(64, 3), np.int64)
FIRST_STATE = _STATE.pack(*_fractions_of_roots(8, 2), 0, b"")


@numba.njit(inline="always")
def _turn(word: int, bits: int) -> int:
    return (word >> bits | word << 32 - bits) & _MASK


@numba.njit(cache=True, nogil=True)
def _compress(words: NDArray[np.int64], blocks: NDArray[np.uint32]) -> None:
    w = np.empty(64, np.int64)
    for first in range(0, len(blocks), 16):
        for i in range(16):
            w[i] = blocks[first + i]
        for i in range(16, 64):
            x, y = w[i - 15], w[i - 2]
            mixed = (_turn(x, 7) ^ _turn(x, 18) ^ x >> 3) + (_turn(y, 17) ^ _turn(y, 19) ^ y >> 10)
            w[i] = w[i - 16] + w[i - 7] + mixed & _MASK
        a, b, c, d, e, f, g, h = words
        for i in range(64):
            left = h + (_turn(e, 6) ^ _turn(e, 11) ^ _turn(e, 25)) + (e & f ^ ~e & g) + _ROUND_KEYS[i] + w[i]
            right = (_turn(a, 2) ^ _turn(a, 13) ^ _turn(a, 22)) + (a & b ^ a & c ^ b & c)
            a, b, c, d, e, f, g, h = left + right & _MASK, a, b, c, d + left & _MASK, e, f, g
        for i, word in enumerate((a, b, c, d, e, f, g, h)):
            words[i] = words[i] + word & _MASK


def update(state: bytes, content: bytes) -> bytes:
    *words, length, rest = _STATE.unpack(state)
    waiting, running = rest[: length % 64] + content, np.array(words, np.int64)
    whole = len(waiting) // 64 * 64
    _compress(running, np.frombuffer(waiting, ">u4", whole // 4).astype(np.uint32))
    return _STATE.pack(*running, length + len(content), waiting[whole:])


def hexdigest(state: bytes) -> str:
    length = _STATE.unpack(state)[8]
    closed = update(state, b"\x80" + bytes((55 - length) % 64) + struct.pack(">Q", 8 * length))
    return struct.pack(">8I", *_STATE.unpack(closed)[:8]).hex()
