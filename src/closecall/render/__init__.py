"""Findings as text: terminal, Markdown, HTML and JSON."""
