"""Gauss and Newton's method, for nonlinear forward maps."""
