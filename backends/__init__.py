"""Computes attention. Each library states its limits without importing anything heavy."""
