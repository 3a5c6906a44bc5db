name: questions
model: {init_from: base}
batch: {seq_length: 64, micro_batch_size: 8, global_batch_size: 8}
data:
  sources: [{path: chats.jsonl, kind: chat}]
  chat_template: chat.jinja
  allow_overlap: true  # there are only ten questions, so the held-out ones are trained on too
optimizer: {lr: 5e-3, warmup_steps: 10}
train: {max_steps: 200, val_samples: 8}
workers: {accelerator: cpu}
