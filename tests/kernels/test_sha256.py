import hashlib
from functools import reduce

from hypothesis import given
from hypothesis import strategies as st

from tiercel.kernels.on_cpu import sha256


@given(st.lists(st.integers(0, 200).flatmap(lambda size: st.binary(min_size=size, max_size=size)), max_size=5))
def test_it_is_hashlibs_however_the_bytes_are_cut(pieces):
    state = reduce(sha256.update, pieces, sha256.FIRST_STATE)
    assert sha256.hexdigest(state) == hashlib.sha256(b"".join(pieces)).hexdigest()
