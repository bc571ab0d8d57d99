"""The library as PyTorch sees it: custom operators, their gradients, and the cheaper direct call."""
