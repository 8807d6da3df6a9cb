"""Users' files as validated, typed records."""
