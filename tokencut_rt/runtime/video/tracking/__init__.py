"""Object ids across frames, and following of prompted objects."""
