epochs: 30
strategy: ddp
random_seed: 0
validation_every: 5
# Both are set, so that the noise and BatchNorm see the same 32 images at any worker count.
batch_size: 32
global_batch_size: 64
loss: bce_logits
optim_lr: 1.5e-3
optim_discriminator: {optim_lr: 1e-3}
lr_scheduler: {name: linear, final_factor: 0.1}
z_dim: 16

channels: 32
probe_images: 2000 # real images that the classifier learns from, and samples that it judges
