"""Reads the checkpoints that DeepSpeed and FSDP wrote, and runs no code from them."""
