"""Tests of the models, the loader and the reference back end."""
