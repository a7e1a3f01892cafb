# Shards the parameters too.
name: deepspeed
zero_stage: 3
config:
  zero_optimization:
    # Left alone, DeepSpeed keeps up to a billion parameters gathered between forward and backward.
    stage3_max_reuse_distance: 0
    stage3_max_live_parameters: 50_000_000
