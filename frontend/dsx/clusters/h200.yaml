# Hosts of eight H200 SXM GPUs: an H100 with more and faster memory.
base: h100
# Of its 141 GB.
memory: 133 GiB
memory_bandwidth: 4.8 TB/s
