"""flash-linear-attention's kernels, as the hybrid launches them."""

import triton

from tests.cuda.jobs import GRIFFIN, assert_only_known_waits, run, spec_of
from tiercel.adapters.fla import autotuners


def test_a_step_waits_no_more_than_griffins_and_no_tile_is_chosen_by_timing(monkeypatch):
    monkeypatch.delattr(triton.testing, "do_bench")
    spec = spec_of(*GRIFFIN, "model.preset=hybrid-1.3b", "model.num_layers=4")
    assert_only_known_waits(run(spec), spec)
    chosen = [config for tuner in autotuners() for config in tuner.cache.values()]
    assert len(chosen) >= 6
