"""Hessian products, eigensolvers and the subspace tracker, in plain PyTorch."""

from avalanche_subspace.core.migration import place_moved_classes
from avalanche_subspace.curvature.hessian.operator import Hessian, HessianSampler
from avalanche_subspace.curvature.hessian.solvers import ConvergenceWarning, Lanczos, Solver
from avalanche_subspace.curvature.hessian.subspace import Subspace
from avalanche_subspace.curvature.hessian.tracker import Tracker

__all__ = ["ConvergenceWarning", "Hessian", "HessianSampler", "Lanczos", "Solver", "Subspace", "Tracker"]

place_moved_classes("curvature")
