"""The service on each node: MPS, recording and SLO control."""
