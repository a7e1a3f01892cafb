epochs: 40
strategy: ddp
random_seed: 0
validation_every: 5
best_metric: validation_clean_loss
# No batch_size: each worker then holds one micro-batch, so a gather sees the whole update.
global_batch_size: 256
drop_last: true
sync_batchnorm: true
optimizer: lars
optim_lr: 0.4
optim_weight_decay: 1e-4
optim_options: {trust_coefficient: 0.02}
no_decay: ["*.bias", "*.norm.*"]
lr_scheduler: {name: cosine, warmup_steps: 50}

channels: 32
temperature: 0.3
probe_images: 1000 # the most labels that a probe learns from, and the images that test it
