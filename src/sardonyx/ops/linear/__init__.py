"""Linear algebra: products of matrices and tensors, and determinants."""
