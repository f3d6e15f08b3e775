"""Code that runs inside users' jobs."""
