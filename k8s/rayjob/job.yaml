name: rayjob
model: {num_layers: 3, hidden_size: 64, num_attention_heads: 2, window_size: 32}
batch: {seq_length: 64, micro_batch_size: 2, global_batch_size: 16, rampup_batch_size: [4, 4, 48]}
data: {sources: [/tiercel/data]}
train: {max_steps: 40, val_samples: 16}
workers: {count: 2}
