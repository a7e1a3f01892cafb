# Horovod's all-reduce.
name: horovod
