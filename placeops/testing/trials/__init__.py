"""The ways in which a kernel is called on one input: as views, on poison, and from two threads."""
