"""Run GPU test suites by name."""
