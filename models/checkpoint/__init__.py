"""Finds and reads a checkpoint's tensors, or makes random ones."""
