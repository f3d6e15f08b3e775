"""`colo bench chaos`: random faults on a sandbox, and the checks that judge them."""
