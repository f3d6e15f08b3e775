"""A job on this node, from prolog to epilog."""
