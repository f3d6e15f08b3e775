"""The default law, which picks between a gate and feedback."""
