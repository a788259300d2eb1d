"""Getting a model onto this machine, once."""
