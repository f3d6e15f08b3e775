"""Inference beside training on the emulated GPU, in virtual time."""
