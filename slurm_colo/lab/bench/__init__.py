"""Benchmarks, which drive the same code as the services."""
