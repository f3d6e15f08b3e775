"""Latency and queue depth from inference servers' Prometheus pages."""
