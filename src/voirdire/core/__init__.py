"""Errors, storage, redaction and formatting that every package shares."""
