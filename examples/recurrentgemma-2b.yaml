# RecurrentGemma 2B from scratch on 8 H100s. `tiercel plan --gpu-memory-gib 80` shows its memory and length.
name: recurrentgemma-2b
model: {preset: recurrentgemma-2b}
precision: bf16-mixed
batch:
  seq_length: 4096
  micro_batch_size: 2
  global_batch_size: 256  # a million tokens
data:
  sources: [/data/corpus]  # .bin/.idx pairs; for text, also name a tokenizer
  validation_fraction: 0.001
optimizer: {lr: 3e-4, warmup_steps: 2000, decay: wsd, wsd_decay_steps: 5000}
train: {max_tokens: 50e9, val_every: 500, checkpoint_every: 1000, on_spike: rollback}
workers: {count: 8, accelerator: gpu, cpus: 4}
