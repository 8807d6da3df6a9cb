"""Judges of every kind behind one `Scorer` protocol, with their scales and the verdict parser."""
