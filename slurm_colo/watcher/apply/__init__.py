"""Carries out what was decided: pauses, requeues and added time."""
