epochs: 10
strategy: ddp
random_seed: 0
steps_per_epoch: 250 # the stream never ends, so this makes an epoch
evaluation_batches: 32
# Four micro-batches an update, each with its own context length: 2 workers accumulate 2 each.
batch_size: 16
global_batch_size: 64
optimizer: adamw
optim_lr: 3e-3
optim_betas: [0.9, 0.98]
lr_scheduler: {name: cosine, warmup_steps: 100}
grad_clip_norm: 1.0

length_scale: 0.15
noise: 0.1
max_context: 20
queries: 20
width: 64
layers: 3
buckets: 100
probe_datasets: 500 # held out, for each context length
