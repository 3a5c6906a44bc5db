# After `pip install examples/plugin`: tiercel train examples/plugin/job.yaml --run-dir runs/plugin
model:
  num_layers: 3
  hidden_size: 96
  num_attention_heads: 2
  block_pattern: [min_gru, min_gru, attention]
  block_options: {min_gru: {expansion: 1.5}}
optimizer: {name: novograd, lr: 3e-3, options: {betas: [0.9, 0.98]}}
batch: {seq_length: 128, micro_batch_size: 4, global_batch_size: 16}
data: {sources: [../../docs/*.md], validation_fraction: 0.05}
train: {max_steps: 100, val_every: 25}
