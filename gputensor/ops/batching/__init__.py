"""What `gt.vmap` does at `bind`."""
