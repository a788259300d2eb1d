"""What a run records, and the verdict and timings that follow from it."""
