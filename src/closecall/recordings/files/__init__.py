"""The recording file format."""
