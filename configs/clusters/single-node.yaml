# The default: SLURM's default partition and account, and one node of 8 GPUs for the adapter.
time: "12:00:00"
gpus: 1
cpus: 8
memory: 64G
stages:
  curate: {array: 4, gpus: 0, cpus: 16}
  picks: {gpus: 1}
  pairs: {gpus: 0, cpus: 16}
  loras: {array: 7}
  triplets: {array: 8}
  encode: {array: 8}
  adapter: {gpus: 8, memory: 400G}
