"""The detector's runtime: its head, decoding, object selection and prompts."""
