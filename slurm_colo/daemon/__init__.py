"""What both services need: systemd, Prometheus and a list of current faults."""
