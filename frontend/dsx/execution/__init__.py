"""Runs compiled programs: their bindings, autograd, pipelines and eager modules."""
