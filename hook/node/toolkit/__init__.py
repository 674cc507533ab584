"""gpuhook as the GPU Operator's toolkit: the operator's variables, carried out on the node."""
