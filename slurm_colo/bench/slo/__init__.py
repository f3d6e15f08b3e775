"""`colo bench slo`."""
