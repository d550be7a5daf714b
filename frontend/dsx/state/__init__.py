"""Where a compiled model's weights and gradients live."""

# Importing this registers the ops of sharded tensors.
from dsx.state import dispatch  # noqa: F401

# For the hooks that it registers.
from dsx.state import stock_optimizers as stock_optimizers
