"""A finding as text, JSON, Markdown or HTML."""
