# ZeRO 2, with the optimizer state and its step on the CPU.
name: deepspeed
zero_stage: 2
offload_optimizer: true
