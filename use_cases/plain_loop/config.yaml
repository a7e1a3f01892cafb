epochs: 5
strategy: ddp
random_seed: 0
batch_size: 32  # Per worker.
optim_lr: 2e-3
loops: [on_strategy, decorated]
