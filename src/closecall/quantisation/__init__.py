"""Quantisation grids, and whether a tensor is a sound quantisation of another. It runs no model."""
