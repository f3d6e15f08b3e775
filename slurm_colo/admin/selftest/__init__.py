"""Checks of our assumptions on a real GPU."""
