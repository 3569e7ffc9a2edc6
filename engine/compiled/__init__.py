"""Builds kernels ahead of the first request, and keeps them for the next start."""
