"""Carrying out a run: environments, controllers, workers and downloads."""
