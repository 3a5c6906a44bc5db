"""Small hybrids, for the tests of their exports."""

from tests.support import run_job
from tiercel.inference.export import export
from tiercel.runs.folder import RunFolder
from tiercel.storage import locate

HYBRID = "model={preset: hybrid-100m, num_layers: 4, hidden_size: 32, num_attention_heads: 2}"
MORE_VALUE_HEADS = "model.block_options.gated_delta={num_key_heads: 2, num_value_heads: 6, key_head_size: 8}"
EXPERTS = "moe={num_experts: 4, ffn_hidden_size: 24, shared_expert_size: 16, shared_expert_gate: true}"
KEYS = {
    "dense": (),
    "other heads": (
        MORE_VALUE_HEADS,
        "model.block_options.gated_delta.value_head_size=12",
        "model.block_pattern=[global_attention, gated_delta, gated_delta]",
        "model.num_attention_heads=4",
        "model.num_query_groups=2",
        "model.kv_channels=20",
        "model.rotary_percentage=0.5",
        "model.tie_embeddings=true",
    ),
    "experts": (EXPERTS, MORE_VALUE_HEADS),
    "folded": (
        "moe={num_experts: 4, router_topk: 3, ffn_hidden_size: 24, shared_expert_size: 16, topk_scaling_factor: 1.7}",
        "model.attention_gate=false",
        "model.layernorm_zero_centered_gamma=false",
        "model.scale_embeddings=true",
    ),
    "no shared expert": ("moe={num_experts: 4, ffn_hidden_size: 24, capacity_factor: 1}",),
}
# A high learning rate, so that every gain and decay has left its initial value.
BRIEFLY = (
    "batch={seq_length: 32, micro_batch_size: 4, global_batch_size: 4}",
    "optimizer={lr: 3e-2, warmup_steps: 0}",
    "train={max_steps: 4, val_samples: 4}",
)


def trained(run_dir, source, *keys):
    run_job(run_dir, source, HYBRID, *BRIEFLY, *keys)
    return run_dir


def exported(run_dir, out, **options):
    export(RunFolder(run_dir), locate(out), **options)
    return out
