"""What the GPUs, the processes and Slurm show of the jobs."""
