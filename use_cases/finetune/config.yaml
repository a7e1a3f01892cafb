epochs: 1
strategy: ddp
random_seed: 0
global_batch_size: 32
optimizer: adamw
optim_lr: 1e-3  # For the adapters, which no group below claims.
optim_weight_decay: 0.05
lr_scheduler: {name: cosine, warmup_steps: 10}
grad_clip_norm: 1.0

# The last two image blocks and the last text block train. The text pooler is not used.
freeze:
  - image.embeddings
  - image.encoder.layer.[0-9]
  - text.embeddings
  - text.encoder.layer.[0-4]
  - text.pooler
param_groups:
  - {pattern: image, lr: 1e-4, weight_decay: 0.01}
  - {pattern: text, lr: 2e-5, weight_decay: 0.01}
no_decay: ["*.bias", "*[nN]orm*"]

# Each a transformers model's name or folder.
image_tower: facebook/dinov2-small
text_tower: sentence-transformers/all-MiniLM-L6-v2
image_size: 56
image_mean: [0.485, 0.456, 0.406]
image_std: [0.229, 0.224, 0.225]
caption_tokens: 64
embedding_size: 128
temperature: 0.1
test_pairs: 500
