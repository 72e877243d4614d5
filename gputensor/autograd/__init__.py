"""The backward walk, and the gradient interfaces built on it."""
