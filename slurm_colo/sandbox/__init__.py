"""A private, real Slurm cluster with emulated GPUs."""
