# Half the traffic, at the price of rounding each gradient to 16 bits.
name: horovod
fp16_allreduce: true
