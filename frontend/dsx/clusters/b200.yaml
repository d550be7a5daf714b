# Hosts of eight B200 GPUs, each with a network card of 400 Gbit/s. The efficiencies
# are the H100's: none was fitted for this GPU.
base: h100
target: cuda:sm_100
# Of its 180 GB.
memory: 171 GiB
fp32: 75 TFLOP/s
bf16: 2250 TFLOP/s
fp8: 4500 TFLOP/s
memory_bandwidth: 7.7 TB/s
host_link:
  bandwidth: 720 GB/s
