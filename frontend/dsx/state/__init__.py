"""Where a compiled model's weights and gradients live."""

# Importing this registers the ops of sharded tensors.
from dsx.state import dispatch  # noqa: F401
