"""Measures a model once, for the options that depend on its activations."""
