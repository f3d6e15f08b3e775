"""Which job goes next, and where."""
