"""Which GPU a job gets. Pure decisions: no I/O, no clock."""
