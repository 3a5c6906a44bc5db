"""The checkpoint format: resharding, and the state that is stored beside the tensors."""

import json
import pickle
import sys
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.support import run_job, tiercel_here, weights
from tiercel.checkpoints import tensors as writing
from tiercel.checkpoints.format import Checkpoint, commit
from tiercel.checkpoints.manager import open_checkpoint
from tiercel.checkpoints.state import decode, encode
from tiercel.distributed.placement import Shard
from tiercel.errors import InputError


def parts(whole, dimension, count):
    offset = [0] * whole.ndim
    for part in whole.tensor_split(count, dimension):
        if part.numel():
            yield Shard("t", part.contiguous(), tuple(whole.shape), tuple(offset))
        offset[dimension] += part.shape[dimension]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_sharding_reads_what_any_other_wrote(store, monkeypatch, dtype):
    monkeypatch.setattr(writing, "_CHUNK_ELEMENTS", 11)
    monkeypatch.setattr(writing, "_FILE_BYTES", 100)
    whole = torch.randn(3, 7, 5).to(dtype)
    commit(store, 1, [writing.write_part(store, 1, rank, [own]) for rank, own in enumerate(parts(whole, 1, 3))])
    stored = open_checkpoint(Checkpoint.at(store))
    for dimension, count in ((0, 2), (1, 4), (2, 5), (0, 1)):
        shards = list(parts(torch.zeros_like(whole), dimension, count))
        stored.fill(shards)
        assert torch.equal(torch.cat([shard.data for shard in shards], dimension), whole)
    with pytest.raises(InputError, match=r"has no t of shape \[3, 7, 6\]"):
        stored.fill(parts(torch.zeros(3, 7, 6), 0, 1))


plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.sampled_from(["$", "", "é"])


@given(
    st.recursive(
        plain,
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(plain, inner) | st.sets(plain),
        max_leaves=8,
    )
)
def test_state_comes_back_as_it_was(state):
    assert decode(json.loads(json.dumps(encode(state)))) == state


def test_tensors_in_the_state_come_back_and_a_users_own_object_only_on_request():
    state = {"scalar": torch.tensor(1.5), "none": torch.zeros(0, 3), "table": torch.randn(2, 3).bfloat16().T}
    assert_close(decode(encode(state)), state, atol=0, rtol=0)
    assert decode(encode([Fraction(1, 3)]), may_unpickle=True) == [Fraction(1, 3)]
    with pytest.raises(InputError, match="holds a pickled Fraction"):
        decode(encode([Fraction(1, 3)]))


@pytest.mark.slow
def test_nothing_in_a_jobs_checkpoint_is_unpickled(tmp_path, text, monkeypatch):
    keys = ("moe.num_experts=2", "precision={mode: 16, fp8: hybrid}")
    run_job(tmp_path / "run", text, *keys, stop_at=1)
    for module, name in ((pickle, "loads"), (pickle, "load"), (torch, "load")):
        real = getattr(module, name)

        def watched(*arguments, real=real, **options):
            assert "/tiercel/" not in sys._getframe(1).f_code.co_filename  # Numba has its cache, and torch its messages
            return real(*arguments, **options)

        monkeypatch.setattr(module, name, watched)
    assert len(run_job(tmp_path / "run", text, *keys, stop_at=2)) == 2
    assert tiercel_here("export", tmp_path / "run", tmp_path / "out").exit_code == 0
    assert weights(tmp_path / "run")
    assert {file.suffix for file in (tmp_path / "run" / "checkpoints").glob("*/*")} == {".json", ".bin"}
