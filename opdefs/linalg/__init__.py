"""Products of matrices and rows, and eigenvalues."""
