"""The functions that `dsx` exports, a module for each."""
