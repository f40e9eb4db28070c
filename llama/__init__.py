"""Loads attention and state-space checkpoints, and runs them on a back end."""
