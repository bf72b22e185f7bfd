"""Quantised pretrained models, as they are and with a planted fault."""
