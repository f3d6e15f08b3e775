"""When training must pause. Pure decisions: no I/O, no clock."""
