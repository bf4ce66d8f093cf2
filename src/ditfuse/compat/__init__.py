"""Other libraries' names for our ops."""
