epochs: 6
strategy: ddp
random_seed: 0
loss: mse
global_batch_size: 8
optimizer: adamw
optim_lr: 1e-2
lr_scheduler: {name: cosine, warmup_steps: 30}
grad_clip_norm: 1.0

points: 48 # along each side of the grid
interval: 0.4 # of simulated time between two fields
spin_up: 8
frames: 18
train_runs: 40
validation_runs: 2
test_runs: 16
rollout_steps: 3 # in training
forecast_steps: 12 # in the test
width: 12
depth: 3
