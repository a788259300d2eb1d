"""Explaining a selection, finding what never runs, and saying what to change. It edits nothing."""
