"""What several ops' definitions share."""
