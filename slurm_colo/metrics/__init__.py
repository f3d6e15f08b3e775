"""The only door to inference servers' metrics."""
