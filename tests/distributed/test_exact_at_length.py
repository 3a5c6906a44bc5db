"""200 steps, with a ramp through 7 and 12 micro-batches, end in one state on 1, 2, 3 and 5 data-parallel ranks."""

import pytest

from tests.distributed.test_exact import BASE, MODELS, bits, keys_of
from tests.support import column, run_job

pytestmark = [pytest.mark.slow, pytest.mark.thorough, pytest.mark.timeout(1800)]

LONG = (
    *BASE,
    "model={num_layers: 2, hidden_size: 112, num_attention_heads: 7, block_pattern: [recurrent, attention]}",
    "batch={seq_length: 16, micro_batch_size: 1, global_batch_size: 12, rampup_batch_size: [2, 5, 400]}",
    "train={max_steps: 200, val_every: 100, val_samples: 7, on_divergence: continue}",
)
DATA_PARALLEL = ("1", "2", "3", "5")


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        ("dense", (*DATA_PARALLEL, "2 pipeline=2", "6 pipeline=2")),
        ("dense bf16 Muon", (*DATA_PARALLEL, "4 pipeline=2")),
        ("sinkhorn fp16", (*DATA_PARALLEL, "4 pipeline=2")),
        ("bias FP8", DATA_PARALLEL),
        ("capacity bf16 Muon", ("2 expert=2", "4 expert=2", "6 expert=2", "4 expert=2 pipeline=2")),
        ("dropless", ("2 expert=2", "10 expert=2")),
    ],
)
def test_the_weights_and_the_optimizers_state_have_one_hash(tmp_path, text, model, layouts):
    for layout in layouts:
        records = run_job(tmp_path / layout, text, *LONG, *MODELS[model].split(), *keys_of(layout))
        assert len(records) == 200
        assert set(column(records, "global_batch_size")) == {2, 7, 12}
        assert bits(tmp_path / layout) == bits(tmp_path / layouts[0]), layout
