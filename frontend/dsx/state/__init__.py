"""Where a compiled model's weights and gradients live."""

# Importing these registers the ops of sharded tensors, and the hooks for optimizers.
from dsx.state import dispatch, stock_optimizers  # noqa: F401
