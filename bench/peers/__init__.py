"""What fastpose is timed against."""
