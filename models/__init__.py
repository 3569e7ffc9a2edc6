"""Turns a checkpoint into layers."""
