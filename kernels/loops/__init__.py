"""The kernel generator: docs/generator.md says what it does, and in which order to read it."""
