import pytest

from tests.support import document, results, run_job
from tiercel.errors import InputError
from tiercel.plan.plan import make_plan
from tiercel.resolving.paths import anchored_value, overrides_from_here
from tiercel.spec.job import JobSpec
from tiercel.spec.overrides import with_overrides
from tiercel.spec.recipe import BASE, Horizon, correction

PRESET = ("model.preset=hybrid-100m", "model.num_attention_heads=2", "model.num_layers=4", "optimizer={}")
LARGE = ("model={preset: griffin-1.3b}", "batch={seq_length: 2048, global_batch_size: 256}", "optimizer={}")


def parsed(*keys):
    return JobSpec.parse(document("text", *keys))


def test_the_corrections():
    tuned = Horizon(batch=2**16, tokens=1e9)
    assert correction(tuned, tuned) == (1, 1)
    assert correction(tuned, Horizon(2**18, 1e9)) == pytest.approx((2, 2))
    assert correction(tuned, Horizon(2**16, 1e10)) == pytest.approx((10**-0.3, 10**-0.7))
    assert correction(tuned, Horizon(2**22, 1e9)).lr == correction(tuned, Horizon(2**26, 1e9)).lr


def test_a_preset_without_a_learning_rate_gets_the_recipe():
    spec = parsed(*LARGE, "train={max_tokens: 30e9}")
    optimizer = spec.optimizer
    assert (spec.model.base_keys, optimizer.name, optimizer.decay, optimizer.floor) == (BASE, "muon", "linear", 0)
    assert optimizer.warmup_steps == spec.total_steps // 50
    assert 0.5 < 1 / (optimizer.lr * optimizer.weight_decay) / spec.total_steps < 2  # the decay's time scale
    assert JobSpec.parse(spec.model_dump(mode="json")) == spec


def test_the_recipe_follows_the_head_the_length_and_the_optimizer():
    def chosen(*keys):
        spec = parsed(*keys)
        return spec.optimizer.embedding_lr_mult, spec.optimizer.options, spec.model.zero_init_outputs

    assert chosen(*LARGE, "train={max_tokens: 30e9}") == (2, {}, True)
    assert chosen(*PRESET, "optimizer.options={steps: 4}") == (16, {"momentum": 0.85, "steps": 4}, True)
    assert chosen(*PRESET, "train.max_steps=450", "batch.rampup_batch_size=null")[1] == {"momentum": 0.9}
    assert chosen(*PRESET, "optimizer.name=adamw") == (16, {}, False)
    assert not chosen(*PRESET, "model.zero_init_outputs=false")[2]


def test_the_recipe_fills_only_what_is_left_out():
    optimizer = parsed(*PRESET, "optimizer={name: adamw, warmup_steps: 3, weight_decay: 0}").optimizer
    assert (optimizer.name, optimizer.warmup_steps, optimizer.warmup_tokens) == ("adamw", 3, None)
    assert (optimizer.weight_decay, optimizer.lr_batch_scaling) == (0, "sqrt")
    assert optimizer.lr < parsed(*PRESET).optimizer.lr


def test_its_keys_are_judged_with_the_recipe_and_a_null_is_a_value():
    optimizer = parsed(*PRESET, "optimizer={min_lr: 5e-4, options: {momentum: 0.9}}").optimizer
    assert (optimizer.name, optimizer.floor) == ("muon", 5e-4)
    optimizer = parsed(*PRESET, "optimizer={min_lr: null, warmup_tokens: null}").optimizer
    assert (optimizer.floor, optimizer.warmup_tokens) == (optimizer.lr / 10, None)
    with pytest.raises(InputError, match=r"train\.max_epochs: .* use max_tokens"):
        parsed(*PRESET, "train={max_epochs: 1}")


def test_the_plan_warns_of_the_recipes_learning_rate_without_its_base():
    for keys, count in (((), 0), (["optimizer.lr=6e-4"], 0), (["optimizer.lr=5e-3"], 1)):
        warnings = make_plan(parsed(*LARGE, "data.sources=/absent", *keys), None).warnings
        assert sum("is high for a width of 2048" in each for each in warnings) == count


@pytest.mark.parametrize(
    "key",
    [
        "model.base_width=null",
        "optimizer.lr=3e-4",
        "phases=[{until_step: 5}, {optimizer: {lr: 1e-4}}]",
        "model.preset=null",
        "model.init_from=/models/base",
        "model.block_pattern=[mine]",
    ],
)
def test_any_other_spec_keeps_the_plain_defaults(key):
    spec = parsed(*PRESET, key)
    assert (spec.model.base_keys, spec.optimizer.name, spec.optimizer.lr) == ({}, "adamw", 3e-4)


@pytest.mark.slow
def test_a_run_keeps_the_recipe_that_it_began_with_or_its_lack(tmp_path, text):
    before_recipes = (*PRESET, "optimizer.lr=3e-4")
    run_job(tmp_path / "old", text, *before_recipes, stop_at=4)
    assert results(run_job(tmp_path / "old", text, *PRESET)) == results(run_job(tmp_path / "a", text, *before_recipes))
    run_job(tmp_path / "new", text, *PRESET, "optimizer.decay=constant", stop_at=8)
    longer = run_job(tmp_path / "new", text, *PRESET, "optimizer.decay=constant", "train.max_steps=12", amend=True)
    assert longer[-1]["lr"] == parsed(*PRESET).optimizer.lr
    keys = (*PRESET, "optimizer={decay: constant, lr: 1e-4}", "train.max_steps=14")
    assert run_job(tmp_path / "new", text, *keys, amend=True)[-1]["lr"] == 1e-4


MIXED = "data.sources=[{path: /a/web.v2.jsonl, weight: 3}, {path: /b, name: code, weight: 1}]"


@pytest.mark.parametrize(("name", "weights"), [("web.v2.jsonl", [0.5, 1]), ("code", [3, 0.5])])
def test_one_sources_weight_is_set_by_its_name(name, weights):
    key = f"data.sources.{name}.weight"
    assert [source.weight for source in parsed(MIXED, f"{key}=0.5").data.sources] == weights
    stored = parsed(MIXED).model_dump(mode="json")
    nested = {"data": {"sources": {name: {"weight": 0.5}}}}
    for overrides in ({key: anchored_value(key, 0.5, "/")}, overrides_from_here([f"{key}=0.5"]), nested):
        branch = JobSpec.parse(with_overrides(stored, overrides, step=4))
        assert [[source.weight for source in branch.at(step).data.sources] for step in (4, 5)] == [[3, 1], weights]


@pytest.mark.parametrize("key", ["data.sources.math.weight", "data.sources.code", "data.sources.0.weight"])
def test_an_unknown_source_is_refused_with_the_names(key):
    with pytest.raises(InputError, match=r"with one of the names web\.v2\.jsonl, code"):
        parsed(MIXED, f"{key}=1")
