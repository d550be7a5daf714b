"""Where a compiled model's weights and gradients live."""
