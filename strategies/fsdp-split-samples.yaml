# 2 workers each compute half of every sample, and the weights are sharded over all workers.
name: fsdp
workers_per_sample: 2
