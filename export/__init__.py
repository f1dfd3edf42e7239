"""From an encoder to a Triton model repository: trace, check, write."""
