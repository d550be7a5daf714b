"""Random programs: small models, meshes and options, each checked beside the oracle."""
