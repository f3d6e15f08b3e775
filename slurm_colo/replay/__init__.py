"""Workloads replayed through the placement policies."""
