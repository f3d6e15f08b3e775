"""The store of recorded runs."""
