"""Plans: asking dsx-opt for them, showing them, and choosing options by them."""
