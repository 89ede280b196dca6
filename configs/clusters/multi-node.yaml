# An example to copy: preemptible GPU nodes without internet, and a CPU partition that has it.
# Run `scadapter prefetch RECIPE` first, with the same HF_HOME.
partition: gpu
account: my-project
time: "04:00:00"
gpus: 1
cpus: 8
memory: 64G
setup:
  - module load cuda
env:
  HF_HUB_OFFLINE: "1"
  WANDB_MODE: offline
sbatch:
  mail-type: FAIL
stages:
  curate: &fetching
    partition: cpu
    array: 8
    gpus: 0
    cpus: 32
    env: {HF_HUB_OFFLINE: "0"}
  picks: {gpus: 1}
  pairs: *fetching
  loras: {array: 14}
  triplets: {array: 32}
  encode: {array: 32}
  adapter: {nodes: 4, gpus: 8, memory: 400G}
  evaluate: {array: 4}
