"""What stands behind a compiled model: its engine, graphs, programs and budget."""
