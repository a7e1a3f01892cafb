# Shards parameters, gradients and optimizer state, block by block.
name: fsdp
