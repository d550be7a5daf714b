"""How `dsx run` takes over each library. dsx_hook calls these at its import."""
