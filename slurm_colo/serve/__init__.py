"""`colo serve`: keeps the replicas of a service running, behind one address."""
