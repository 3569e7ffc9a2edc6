"""Triton kernels of the layers. Only a GPU imports them."""
