"""Faults to plant in real compiles, which the verifiers must catch."""
