"""Showing a run: in a terminal, as JUnit XML and as a page."""
