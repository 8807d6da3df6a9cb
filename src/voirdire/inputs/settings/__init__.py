"""Settings that users construct in Python."""
