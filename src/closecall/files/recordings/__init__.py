"""The recording file: safetensors with a JSON manifest. docs/recordings.md describes it."""
