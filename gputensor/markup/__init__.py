"""HTML, charts and numbers for people to read. It knows nothing of tensors."""
