name: capitals
model: {num_layers: 3, hidden_size: 64, num_attention_heads: 2, window_size: 64}
batch: {seq_length: 64, micro_batch_size: 2, global_batch_size: 8, rampup_batch_size: [4, 4, 160]}
data:
  sources: [{path: junk.txt, weight: 1}, {path: facts.txt, weight: 1000}]
  validation_fraction: 0.05
optimizer: {lr: 3e-3, warmup_steps: 10, decay: wsd, wsd_decay_steps: 30}
train: {max_steps: 230, val_every: 50, val_samples: 16, checkpoint_every: 25}
workers: {count: 2, accelerator: cpu, cpus: 0.5}
phases:
  - {name: main, until_step: 200}
  - name: anneal
    data: {sources: [{path: facts.txt, weight: 7}, {path: travel.txt, weight: 1}]}
