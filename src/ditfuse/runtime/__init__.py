"""What runs an op: the choice of path, launches and their cache, self-checks and registration."""
