# Accelerate, which follows `accelerate launch` or a config_file.
name: accelerate
