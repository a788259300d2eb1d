"""What users write in sessions/, and how it is loaded and checked. Standard library only."""
