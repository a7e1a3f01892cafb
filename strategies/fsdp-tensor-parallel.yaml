# Splits each layer over 2 workers, by a Hugging Face model's own plan, and shards the pieces.
# Any other model needs one, such as
# tensor_plan: {"blocks.*.up": colwise, "blocks.*.down": rowwise}
name: fsdp
tensor_parallel: 2
