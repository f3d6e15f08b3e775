"""Holding a job back, and letting it go whatever happens."""
