"""Triton kernels for absorbed attention over a latent cache."""
