# Three phases on two CPU workers, in about a minute: the manual under a batch ramp, an anneal that adds the examples'
# code, and then samples four times as long.
name: phases
model: {num_layers: 3, hidden_size: 96, num_attention_heads: 2, window_size: 64}
batch: {seq_length: 64, micro_batch_size: 2, global_batch_size: 16, rampup_batch_size: [4, 4, 120]}
data:
  sources: [{name: manual, path: ../docs/*.md}]
  validation_fraction: 0.05
optimizer: {lr: 3e-3, warmup_steps: 10, decay: wsd, wsd_decay_steps: 30}
train: {max_steps: 70, val_every: 10}
workers: {count: 2, accelerator: cpu}
phases:
  - {name: main, until_step: 40}
  - name: anneal
    until_step: 60
    data:
      sources:
        - {name: manual, path: ../docs/*.md, weight: 3}
        - {name: code, path: ./*.py, weight: 1}
  - name: long
    batch: {seq_length: 256, micro_batch_size: 1, global_batch_size: 4}
    model: {window_size: 256}
