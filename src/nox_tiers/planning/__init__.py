"""What runs where, and in which order. Pure: no clock, process or file."""
