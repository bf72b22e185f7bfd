"""What a whole `compare` costs in time and memory, beside other ways of finding a difference."""
