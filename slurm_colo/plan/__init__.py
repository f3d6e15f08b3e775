"""Replays a workload through the placement policies, to say how many GPUs each needs."""
