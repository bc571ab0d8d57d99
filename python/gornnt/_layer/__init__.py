"""A joiner's output layer as a module: its effective weight and bias, and the loss through it."""
