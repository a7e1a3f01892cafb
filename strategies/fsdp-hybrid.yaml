# Shards within each node and replicates across them, so that only gradients cross the network.
name: fsdp
shard_size: node
