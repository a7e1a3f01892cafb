# 2 workers each compute half of every sample. The model must call itw.sample.
name: ddp
workers_per_sample: 2
