"""Installing the toolkit on a cluster, and checking the installation."""
