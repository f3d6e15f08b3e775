"""The only door to NVML and MPS."""
