# Keeps each block gathered until its backward pass: less traffic, more memory.
name: fsdp
reshard_after_forward: false
