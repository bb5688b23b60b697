"""Times placeops against its peers. Run `python -m benchmarks --help`."""
