"""Which GPUs the host has: asking NVML or procfs, and keeping the answer."""
