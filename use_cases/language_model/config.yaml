epochs: 1
strategy: fsdp
random_seed: 0
global_batch_size: 16
optimizer: adamw
optim_lr: 1e-4
optim_weight_decay: 0.01
lr_scheduler: {name: linear, warmup_steps: 2}
grad_clip_norm: 1.0
gather_model: false  # The export comes from the checkpoint, so training needs no whole copy.
keep_checkpoints: 1  # With Adam's state, each is three times the size of the model.

pretrained: distilbert/distilgpt2  # A causal language model's name or folder.
line_tokens: 64  # Longer lines are cut.
test_lines: 40
