"""The binding of the C library: its structs, and its functions on tensors. Autograd is not involved."""
