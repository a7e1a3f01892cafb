# Shards the optimizer state and the gradients.
name: deepspeed
zero_stage: 2
