"""Experiments and planning. Only the command line imports it."""
