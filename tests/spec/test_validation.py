import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from tests.support import document
from tiercel.errors import SpecError
from tiercel.resolving.sources import Roots
from tiercel.resolving.validation import validate_spec
from tiercel.spec.costs import count_parameters
from tiercel.spec.job import JobSpec
from tiercel.spec.model import ModelSpec
from tiercel.spec.presets import PRESETS
from tiercel.spec.section import Section


def problems(spec, roots=None):
    with pytest.raises(SpecError) as caught:
        validate_spec(spec, roots)
    return [str(problem) for problem in caught.value.problems]


def test_problems_of_every_kind_come_together_even_within_one_section():
    spec = document("/nowhere.txt", "batch.micro_bach_size=2", "batch.rampup_batch_size=[4, 8, 48]", "data.shuffle=3")
    misspelt, ramp, wrong_type, missing = problems(spec)
    assert misspelt == "batch.micro_bach_size: unknown key; did you mean micro_batch_size?"
    assert ramp.startswith("batch.rampup_batch_size: increments of 8 do not lead from 4 to global_batch_size 16")
    assert wrong_type.startswith("data.shuffle: ")
    assert missing.startswith("data.sources[0]: /nowhere.txt does not exist")


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ("model.num_attention_heads=16 model.hidden_size=40 model.num_gate_blocks=4", "model.num_attention_heads"),
        ("model.num_query_groups=3", "model.num_query_groups"),
        ("model.num_gate_blocks=5", "model.num_gate_blocks"),
        ("model.rotary_percentage=0.4", "model.rotary_percentage"),
        ("model.vocab_size=256", "model.vocab_size"),
        ("model.num_layers=1000000000", "model.num_layers"),
        ("model.num_layers=true", "model.num_layers"),
        ("model.preset=griffin-1b", "model.preset"),
        ("model.recompute_granularity=full model.activations_checkpoint_recurrent=true", "model.recompute_granularity"),
        ("precision=bf17", "precision.mode"),
        ("batch.rampup_batch_size=[20,4,48]", "batch.rampup_batch_size"),
        ("batch.rampup_batch_size=[4,3,48]", "batch.rampup_batch_size"),
        ("batch.rampup_batch_size=null batch.micro_batch_size=3", "batch.global_batch_size"),
        ("batch.schedule=[[0,4],[8,16]]", "batch.schedule"),
        ("batch.rampup_batch_size=null batch.schedule=[[2,4],[8,16]]", "batch.schedule"),
        ("batch.rampup_batch_size=null batch.schedule=[[0,4],[8,12]]", "batch.schedule"),
        ("batch.rampup_batch_size=null batch.schedule=[[0,3],[8,16]]", "batch.schedule"),
        ("data.tokenizer=/absent/tokenizer.json", "data.tokenizer"),
        ("data.skip_samples=[[4,4]]", "data.skip_samples[0]"),
        ("data.eod_token_id=300 model.vocab_size=300", "data.eod_token_id"),
        ("data.sources=[]", "data.sources"),
        ("data.validation_fraction=0", "data.validation_fraction"),
        ("optimizer.lr=.nan", "optimizer.lr"),
        ("optimizer.min_lr=1", "optimizer.min_lr"),
        ("optimizer.decay=wsd", "optimizer.wsd_decay_steps"),
        ("optimizer.wsd_decay_steps=2", "optimizer.wsd_decay_steps"),
        ("optimizer.decay=wsd optimizer.wsd_decay_steps=8 optimizer.warmup_steps=3", "optimizer.wsd_decay_steps"),
        ("optimizer.decay=constant optimizer.lr_decay_steps=5", "optimizer.lr_decay_steps"),
        ("optimizer.warmup_steps=5 optimizer.lr_decay_steps=5", "optimizer.lr_decay_steps"),
        ("train.max_steps=null", "train.max_steps"),
        ("train.max_tokens=1e9", "train.max_tokens"),
        ("train.max_steps=null train.max_samples=3", "train.max_samples"),
        ("workers.count=[3,2]", "workers.count"),
        ("workers.count=[1,2,3]", "workers.count"),
        ("workers.count=[2,3] parallel.pipeline=2", "workers.count"),
        ("workers.cpus=1.5", "workers.cpus"),
    ],
)
def test_each_mistake_is_one_problem_at_its_key(text, overrides, key):
    (found,) = problems(document(text, *overrides.split()))
    assert found.startswith(f"{key}: ")


@pytest.mark.parametrize(
    ("overrides", "keys"),
    [
        ("moe.capacity_factor=1 moe.load_balancing=sinkhorn", "moe.capacity_factor load_balancing"),
        ("moe.capacity_factor=1 moe.dispatcher=allgather", "moe.capacity_factor dispatcher"),
        ("moe.capacity_factor=0", "moe.capacity_factor"),
        ("moe.pad_to_capacity=true", "moe.pad_to_capacity capacity_factor"),
        ("moe.router_topk=5", "moe.router_topk num_experts"),
        ("moe.router_topk=1 moe.pre_softmax=false", "moe.pre_softmax router_topk"),
        ("moe.load_balancing=none moe.aux_loss_coeff=0.1", "moe.aux_loss_coeff load_balancing"),
        ("moe.dispatcher=alltoall_seq", "moe.dispatcher"),
        ("parallel.tensor=2 workers.count=3", "workers.count parallel.tensor"),
        ("parallel.expert=3", "moe.num_experts parallel.expert"),
        ("parallel.expert=2 moe=null", "parallel.expert moe"),
        ("parallel.tensor=4 parallel.expert=2 moe.tp_extend_ep=true", "moe.num_experts tp_extend_ep"),
        ("parallel.tensor=2 parallel.sequence=false", "parallel.sequence moe"),
        ("parallel.tensor=2 moe.ffn_hidden_size=7", "parallel.tensor moe.ffn_hidden_size"),
        ("parallel.tensor=2 model.ffn_hidden_size=7 moe=null", "parallel.tensor model.ffn_hidden_size"),
        ("parallel.tensor=2 model.num_gate_blocks=1", "parallel.tensor model.num_gate_blocks"),
        ("parallel.tensor=8 model.num_gate_blocks=8", "parallel.tensor model.num_attention_heads"),
        ("parallel.tensor=2 batch.seq_length=7", "parallel.tensor batch.seq_length"),
        ("parallel.tensor=32 model.hidden_size=128 model.num_attention_heads=32", "parallel.tensor model.vocab_size"),
        (
            "parallel.tensor=2 model.hidden_size=48 model.num_attention_heads=6 model.num_query_groups=3",
            "parallel.tensor model.num_query_groups",
        ),
        ("parallel.pipeline=4", "parallel.pipeline model.num_layers"),
    ],
)
def test_an_impossible_combination_names_its_keys(text, overrides, keys):
    (found,) = problems(document(text, "moe.num_experts=4", "workers.count=96", *overrides.split()))
    assert found.startswith(f"{keys.split()[0]}: ")
    assert keys.split()[-1] in found


@pytest.mark.parametrize("override", ["train.profile_steps=[3, 11]", "train.compile=always"])
def test_a_profile_past_the_end_and_an_unknown_compile_are_refused(text, override):
    (found,) = problems(document(text, override))
    assert found.startswith(f"{override.partition('=')[0]}: ")


def test_compile_is_on_for_gpus_and_a_resume_keeps_that(text):
    spec = validate_spec(document(text, "workers.accelerator=auto"))
    on_gpus, on_cpus = (spec.resolve(gpus_available=available) for available in (True, False))
    resumed = spec.resolve(gpus_available=False, previous=on_gpus)
    assert [each.train.compile for each in (on_gpus, on_cpus, resumed)] == [True, False, True]


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=2),
    max_leaves=5,
)


def all_keys(section=JobSpec, prefix=()):
    for name in section.model_fields:
        yield (*prefix, name)
        if subsection := section._subsection(name):
            yield from all_keys(subsection, (*prefix, name))


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(all_keys()), ids=".".join)
@settings(max_examples=20)
@given(value=json_values)
def test_any_value_at_any_key_is_accepted_or_explained(text, path, value):
    spec = section = document(text / "table-02.txt")
    for name in path[:-1]:
        section = section.setdefault(name, {})
    section[path[-1]] = value
    try:
        accepted = validate_spec(spec)
    except SpecError:
        assert all(": " in problem for problem in problems(spec))
    else:
        assert JobSpec.model_validate(accepted.model_dump(mode="json")) == accepted


def test_a_spec_is_frozen_and_checks_itself(text):
    spec = JobSpec(**document(text))
    with pytest.raises(ValidationError, match="frozen"):
        spec.batch.seq_length = 3
    with pytest.raises(ValidationError, match="rampup_batch_size"):
        JobSpec(**document(text, "batch.rampup_batch_size=[4, 8, 48]"))
    assert all(isinstance(value, Section) for value in (spec.model, spec.optimizer, spec.workers))


def test_absent_keys_inherit_from_the_preset_and_null_overrides_it():
    model = ModelSpec(preset="hawk-400m", num_layers=2, recurrent_width=None)
    assert (model.num_layers, model.hidden_size, model.lru_width, model.gate_blocks) == (2, 1536, 1536, 16)
    assert (model.blocks, model.logits_soft_cap, model.scale_embeddings) == (("recurrent",) * 2, None, False)


def test_the_presets():
    counts = {name: count_parameters(ModelSpec(preset=name)) for name in PRESETS}
    assert len(counts) == 23
    assert (counts["recurrentgemma-2b"], counts["recurrentgemma-9b"]) == (2_682_862_080, 8_579_977_216)


def test_auto_is_resolved_once(text):
    spec = JobSpec(**document(text, "workers.accelerator=auto"))
    on_cpu, on_gpu = (spec.resolve(gpus_available=available) for available in (False, True))
    assert (on_cpu.workers.accelerator, on_cpu.precision.mode) == ("cpu", "32")
    assert (on_gpu.workers.accelerator, on_gpu.precision.mode) == ("gpu", "bf16-mixed")
    assert spec.resolve(gpus_available=True, previous=on_cpu) == on_cpu


def test_paths_must_resolve_inside_the_data_roots(tmp_path, text):
    root = tmp_path / "root"
    root.mkdir()
    (root / "own.txt").write_text("text")
    assert validate_spec(document(root / "*.txt"), Roots([str(root)])).total_steps == 10
    (root / "link.txt").symlink_to(text / "table-02.txt")
    for source in (text, text / "absent.txt", root / "link.txt", root, root / "*.txt", root / ".." / "*"):
        (found,) = problems(document(source), Roots([str(root)]))
        assert "outside the data roots" in found


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("corpus.orc", "write it as JSONL or Parquet"),
        ("corpus.tar.gz", "is an archive; unpack it"),
        ("corpus.bin", "corpus.idx is missing"),
        ("corpus.bin corpus.idx notes.txt", "mixes .bin/.idx files"),
        ("corpus.bin corpus.idx", "model.vocab_size: a .bin source does not tell"),
    ],
)
def test_other_formats_are_not_mistaken_for_text(tmp_path, names, message):
    for name in names.split():
        (tmp_path / name).write_text("{}")
    (found,) = problems(document(tmp_path))
    assert message in found


def test_validation_files_inside_a_training_folder_are_refused(text):
    (found,) = problems(document(text, "data.validation_fraction=null", f"data.validation={text}/table-02.txt"))
    assert "table-02.txt is also in data.sources" in found


def test_the_spec_and_the_server_import_no_torch():
    script = "import sys, tiercel, tiercel_service.api.server; tiercel.JobSpec; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
