# A Griffin with 16 experts in FP8, with token drop and a batch-size ramp, on one to four nodes of 8 H100s.
name: moe-fp8
model: {preset: griffin-1.3b, vocab_size: 49152}  # SmolLM2's tokenizer; the head stays in bf16, and is 7% of the FLOPs
moe:
  num_experts: 16
  ffn_hidden_size: 3072  # two of them cost as much as the dense MLP
  capacity_factor: 1.25  # `tiercel capacity` shows what other factors would drop
  z_loss_coeff: 1e-3
precision: {mode: bf16-mixed, fp8: hybrid, fp8_recipe: tensorwise}
batch:
  seq_length: 4096
  micro_batch_size: 2
  global_batch_size: 512
  rampup_batch_size: [64, 64, 500000]
data:
  sources: [/data/corpus]  # .bin/.idx pairs; for text, also name a tokenizer
  validation_fraction: 0.001
optimizer: {lr: 4e-4, warmup_steps: 2000}
train: {max_tokens: 100e9, val_every: 500, checkpoint_every: 1000}
workers: {count: [8, 32], accelerator: gpu, cpus: 4}
parallel: {expert: 8}
