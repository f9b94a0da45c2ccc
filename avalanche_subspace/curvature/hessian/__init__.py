"""The Hessian of a loss: Hessian-vector products, eigensolvers and summaries of the spectrum."""
