"""Checkpoints: containers, pickles and device remapping. Tensor bytes stay in the core."""
