"""The emulated GPU, and jobs that run on it."""
