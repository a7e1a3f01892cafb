# DeepSpeed's all-reduce, with nothing sharded.
name: deepspeed
zero_stage: 0
