"""Selection of the scale of a convex prior that is not Gaussian."""

from .selection import tune_by_risk

__all__ = ["tune_by_risk"]
