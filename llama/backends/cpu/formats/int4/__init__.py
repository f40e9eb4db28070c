"""Group-wise 4-bit weights, multiplied with int8 inputs."""
