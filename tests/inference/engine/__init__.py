"""A toy inference engine: the code under test, standing where your product would."""
