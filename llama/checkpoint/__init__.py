"""Downloads checkpoints, and reads their configs and tensors. It never runs code from a checkpoint."""

from llama.checkpoint.hub import limit_hub_timeouts

limit_hub_timeouts()
