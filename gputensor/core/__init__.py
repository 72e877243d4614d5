"""What every layer shares: dtypes, layouts, storage, devices, primitives and graph nodes."""
