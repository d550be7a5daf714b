# Hosts of eight A100 SXM GPUs of 80 GB, each with a network card of 200 Gbit/s. The
# efficiencies are the H100's: none was fitted for this GPU.
base: h100
target: cuda:sm_80
fp32: 19.5 TFLOP/s
bf16: 312 TFLOP/s
memory_bandwidth: 2039 GB/s
offload_bandwidth: 12 GB/s
host_link:
  bandwidth: 240 GB/s
network:
  bandwidth: 23 GB/s
