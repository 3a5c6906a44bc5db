import pytest
import yaml

from tests.support import tiercel
from tiercel import JobSpec
from tiercel.spec.errors import InputError
from tiercel.spec.nemo import NemoConfig

CONFIG = """
name: ${model.num_layers}-layers
trainer: {devices: 4, num_nodes: 2, precision: 16, max_steps: 100000, val_check_interval: 100, limit_val_batches: 50}
exp_manager: {name: "${oc.env:USER}"}
model:
  num_layers: 26
  hidden_size: 2560
  num_attention_heads: 10
  vocab_size: 256000
  kv_channels: null
  encoder_seq_length: 512
  window_size: [1024, 0]
  layernorm_epsilon: 1e-6
  init_method_std: 0.02
  hidden_dropout: 0.1
  attention_dropout: 0.0
  micro_batch_size: 2
  global_batch_size: 64
  rampup_batch_size: [16, 16, 1000]
  tensor_model_parallel_size: 2
  sequence_parallel: false
  activations_checkpoint_granularity: full
  data:
    data_prefix: [0.25, /data/a, "0.75", /data/b]
    seq_length: ${..encoder_seq_length}
    splits_string: 900,50,50
    dataloader_type: single
    reset_position_ids: false
  optim:
    name: fused_adam
    lr: 2e-4
    betas: [0.9, 0.98]
    sched: {name: CosineAnnealing, warmup_steps: 500, constant_steps: 50000, min_lr: 2e-5}
"""


def test_a_nemo_config_becomes_a_spec_and_the_rest_is_listed(tmp_path):
    (tmp_path / "nemo.yaml").write_text(CONFIG)
    run = tiercel("import-nemo", tmp_path / "nemo.yaml")
    spec = JobSpec.parse(yaml.safe_load(run.stdout))
    assert (spec.name, spec.workers.count, spec.precision.mode, spec.parallel.tensor) == ("26-layers", 8, "16-mixed", 2)
    assert (spec.model.window_size, spec.model.recompute_granularity, spec.train.val_samples) == (1024, "full", 3200)
    assert (spec.batch.seq_length, spec.batch.rampup_batch_size) == (512, (16, 16, 1000))
    assert [(source.path, source.weight) for source in spec.data.sources] == [("/data/a", 0.25), ("/data/b", 0.75)]
    assert (spec.data.validation_fraction, spec.data.reset_at_documents) == (0.1, False)
    assert (spec.optimizer.min_lr, spec.optimizer.lr_decay_steps) == (2e-5, 50000)
    listed = [line.removeprefix("not carried over: ").split(":")[0] for line in run.stderr.splitlines()]
    assert listed == ["model.init_method_std", "model.hidden_dropout", "model.data.splits_string", "exp_manager.name"]


def test_what_is_missing_is_still_to_mend(tmp_path):
    (tmp_path / "nemo.yaml").write_text(CONFIG.replace('[0.25, /data/a, "0.75", /data/b]', "???"))
    assert "still to mend: data.sources" in tiercel("import-nemo", tmp_path / "nemo.yaml").stderr


def test_a_quoted_count_is_named_and_not_repeated_as_text():
    with pytest.raises(InputError, match=r"trainer\.num_nodes is '2'"):
        NemoConfig({"model": {"hidden_size": 8}, "trainer": {"devices": 4, "num_nodes": "2"}})


def test_a_name_survives_output_in_ascii(tmp_path, monkeypatch):
    (tmp_path / "nemo.yaml").write_text(CONFIG.replace("-layers", " Blöcke"), encoding="utf-8")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert yaml.safe_load(tiercel("import-nemo", tmp_path / "nemo.yaml").stdout)["name"] == "26 Blöcke"


@pytest.mark.parametrize("model", [{}, {"hidden_size": "${model.hidden_size}"}, {"hidden_size": 8, "window_size": 4}])
def test_other_files_are_refused(model):
    with pytest.raises(InputError, match="config"):
        NemoConfig({"model": model})
