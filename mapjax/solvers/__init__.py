"""The methods, the loop that runs them, and the choice between them."""

from .entry import solve
from .multistart import Minimisers, minimisers
from .solution import Solution, SolveError, SolveInterrupt, Status

__all__ = [
    "Minimisers",
    "Solution",
    "SolveError",
    "SolveInterrupt",
    "Status",
    "minimisers",
    "solve",
]
