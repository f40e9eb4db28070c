"""Sizes a model's weights and state from its config alone, also for models that can't be served."""
