"""gpuhook as the GPU Operator's driver manager, the init container of its driver pod."""
