"""Logits into tokens and their log-probabilities."""
