"""What is done to running jobs. No I/O and no clock."""
