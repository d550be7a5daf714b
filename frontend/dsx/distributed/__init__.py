"""Process groups, connections, topology, and agreement between ranks."""
