"""Tokenization, chat templates, stop strings, structured output and tool calls."""
