"""Joints that are given as modules: whether each can be fused or tiled, and the loss that follows."""
