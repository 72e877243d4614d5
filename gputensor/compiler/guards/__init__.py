"""What a trace depends on in Python, and whether that still holds."""
