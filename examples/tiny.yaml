# A small Griffin on two CPU workers. It learns Tiercel's own manual in about a minute.
name: tiny
model: {num_layers: 3, hidden_size: 96, num_attention_heads: 2, window_size: 64}
batch:
  seq_length: 128
  micro_batch_size: 2
  global_batch_size: 16
  rampup_batch_size: [4, 4, 240]  # from 4 to 16 in steps of 4, over the first 240 samples
data:
  sources: [../docs/*.md]
  validation_fraction: 0.05
optimizer: {lr: 3e-3, warmup_steps: 10}
train: {max_steps: 100, val_every: 25}
workers: {count: 2, accelerator: cpu}
