"""Talks to people and clients: the command line and the HTTP API."""
