epochs: 8
strategy: ddp
random_seed: 0
batch_size: 4 # pairs of windows, each with all the units of its recording
global_batch_size: 8
optimizer: adamw
optim_lr: 3e-3
optim_weight_decay: 0.01
lr_scheduler: {name: cosine, warmup_steps: 50}
grad_clip_norm: 1.0

simulated_recordings: 32
bin_seconds: 0.01
window_seconds: 4.0
max_gap_seconds: 30.0 # between the starts of the two views
pairs_per_epoch: 1000
width: 64
temperature: 0.2
probe_windows: 20 # per recording; a unit's embedding is the mean over them
