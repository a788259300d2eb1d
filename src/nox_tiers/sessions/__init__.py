"""The thin layer that turns declarations and tools into Nox sessions."""
