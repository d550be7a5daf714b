"""Reads a DeepSpeed configuration as dsx's options. See docs/from-deepspeed.md."""
