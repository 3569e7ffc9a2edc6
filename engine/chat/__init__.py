"""Conversations into prompts, and replies into reasoning, content and tool calls."""
