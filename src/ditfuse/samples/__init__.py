"""Seeded models and inputs for the demo, the tests and the benchmarks."""
