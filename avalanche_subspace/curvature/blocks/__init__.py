"""The blocks of a block-diagonal curvature matrix, with one file for each kind."""
