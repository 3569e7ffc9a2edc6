"""Structured output: schemas into grammars, and grammars into masks over the logits."""
