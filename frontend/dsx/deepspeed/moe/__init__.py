"""`deepspeed.moe`. Its layer drops tokens and gates as `dsx.nn.MoE` does not."""

from dsx.deepspeed import absent
from dsx.deepspeed.moe import utils

__all__ = ["layer", "utils"]

layer = absent.stand_for("moe.layer")
