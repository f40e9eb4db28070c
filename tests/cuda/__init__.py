"""Tests of the CUDA back end. They use the GPU if there is one, and otherwise Triton's interpreter and compiler."""
