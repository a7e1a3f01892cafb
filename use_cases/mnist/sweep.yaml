# itw sweep use_cases/mnist/job.yaml use_cases/mnist/sweep.yaml --output outputs/mnist-sweep
method: bayes
metric: {name: validation_loss, goal: minimize}
run_cap: 12
early_terminate: {type: hyperband, min_iter: 1, eta: 3}
parameters:
  optim_lr: {distribution: log_uniform_values, min: 1e-4, max: 1e-1}
  global_batch_size: {values: [32, 64, 128]}
  lr_scheduler:
    parameters:
      warmup_steps: {min: 0, max: 40}
