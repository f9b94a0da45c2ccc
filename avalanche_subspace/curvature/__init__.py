"""Hessian products, eigensolvers and the subspace tracker, in plain PyTorch."""

from avalanche_subspace.curvature.hessian import Hessian, HessianSampler
from avalanche_subspace.curvature.solvers import ConvergenceWarning, Lanczos, Solver
from avalanche_subspace.curvature.subspace import Subspace
from avalanche_subspace.curvature.tracker import Tracker

__all__ = ["ConvergenceWarning", "Hessian", "HessianSampler", "Lanczos", "Solver", "Subspace", "Tracker"]
