"""The Hessian: its products, eigensolvers, the tracker and the spectrum."""
