"""Families that can be planned and simulated, but not served.

Their configs give the exact shape of the state. Small tensors such as norms, biases and gates may be missing, so the
number of parameters is right to about 1%.
"""

from llama.models.state_only.blocks import remove_indexers
from llama.models.state_only.registry import parse_state_only_config

__all__ = ["parse_state_only_config", "remove_indexers"]
