"""Owns the pages: their layout, their bookkeeping and the one path that writes them."""
