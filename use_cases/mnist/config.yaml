epochs: 8
strategy: ddp
random_seed: 0
global_batch_size: 64
loss: cross_entropy
optimizer: adamw
optim_lr: 3e-3
lr_scheduler: {name: cosine, warmup_steps: 20}
