"""Tests that run on every rank at once. tests/distributed/test_jobs.py starts them."""
