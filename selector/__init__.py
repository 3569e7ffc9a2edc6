"""Decides which library serves each attention case."""
