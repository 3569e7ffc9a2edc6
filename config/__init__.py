"""Turns flags, YAML and the environment into one validated value."""
