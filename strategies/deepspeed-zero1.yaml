# Shards the optimizer state.
name: deepspeed
zero_stage: 1
