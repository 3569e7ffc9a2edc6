"""Runs transformers' own implementation of a model that has no family here, on our routes and cache."""
