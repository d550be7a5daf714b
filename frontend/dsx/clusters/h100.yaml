# Hosts of eight H100 SXM GPUs, each with a network card of 400 Gbit/s. All figures
# are for one GPU. The rates are NVIDIA's, without sparsity.
target: cuda:sm_90
ranks_per_host: 8
# Of its 80 GB; CUDA, NCCL and the allocator take the rest.
memory: 74 GiB
fp32: 67 TFLOP/s
bf16: 989 TFLOP/s
fp8: 1979 TFLOP/s
memory_bandwidth: 3.35 TB/s
offload_bandwidth: 25 GB/s
op_overhead: 3 us
half_side: 128
half_length: 256
# The shares of those rates that kernels reach. They are fitted to published runs, as
# docs/predictions.md explains.
efficiency:
  matmul: 0.79
  fp8: 0.8
  attention: 0.33
  memory: 0.7
# About what NCCL gets of 450 GB/s, and of 400 Gbit/s.
host_link:
  bandwidth: 360 GB/s
  latency: 10 us
  # What NCCL reckons for NVLink under its LL128 protocol.
  hop: 1.9 us
  overlap: 0.8
network:
  bandwidth: 46 GB/s
  latency: 5 us
  overlap: 0.9
