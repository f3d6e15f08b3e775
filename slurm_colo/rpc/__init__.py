"""Signed calls to the dispatcher."""
