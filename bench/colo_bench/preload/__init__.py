"""The preload beside SIGSTOP."""
