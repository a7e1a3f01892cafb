# The job of train.py with no script: itw run use_cases/mnist/job.yaml -n 2
epochs: 8
strategy: ddp
random_seed: 0
global_batch_size: 64
loss: cross_entropy
optimizer: adamw
optim_lr: 3e-3
lr_scheduler: {name: cosine, warmup_steps: 20}
checkpoints_location: outputs/mnist/checkpoints

model:
  _target_: torch.nn.Sequential
  _args_:
    - {_target_: torch.nn.Conv2d, _args_: [1, 16, 3], padding: 1}
    - {_target_: torch.nn.MaxPool2d, kernel_size: 2}
    - {_target_: torch.nn.ReLU}
    - {_target_: torch.nn.Conv2d, _args_: [16, 32, 3], padding: 1}
    - {_target_: torch.nn.MaxPool2d, kernel_size: 2}
    - {_target_: torch.nn.ReLU}
    - {_target_: torch.nn.Flatten}
    - {_target_: torch.nn.Linear, in_features: 1568, out_features: 128}
    - {_target_: torch.nn.ReLU}
    - {_target_: torch.nn.Linear, in_features: 128, out_features: 10}

train_dataset: {_target_: itw.load_mnist, split: train}
validation_dataset: {_target_: itw.load_mnist, split: validation}
test_dataset: {_target_: itw.load_mnist, split: test}

metrics:
  accuracy: {_target_: torchmetrics.classification.MulticlassAccuracy, num_classes: 10, average: micro}
