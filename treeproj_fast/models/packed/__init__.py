"""A model's blocks on our kernels, over rows that are packed with no padding."""
