# The least GPU memory: ZeRO 3, with parameters and optimizer state on the CPU.
name: deepspeed
zero_stage: 3
offload_optimizer: true
offload_parameters: true
