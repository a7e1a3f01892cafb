# Adasum in place of the mean. Needs mpirun and 2, 4, 8... workers.
name: horovod
use_adasum: true
