"""Record unchanged training scripts with a harmless change or a fault, and count the answers."""
