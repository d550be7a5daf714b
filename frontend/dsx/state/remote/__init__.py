"""Files that an fsspec URL names, such as those in an object store."""
