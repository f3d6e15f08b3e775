"""Let Slurm jobs share GPUs safely."""
