"""Errors, units and arithmetic that every package uses."""
