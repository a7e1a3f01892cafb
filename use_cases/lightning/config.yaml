# A LightningCLI config. Under torchrun, trainer.devices follows the number of workers.
seed_everything: 0
model:
  class_path: digits.Classifier
  init_args: {lr: 2e-3}
data:
  class_path: digits.Digits
  init_args: {batch_size: 32}
trainer:
  max_epochs: 6
  log_every_n_steps: 10
  enable_progress_bar: false
