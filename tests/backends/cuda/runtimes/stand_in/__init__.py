"""Tests that need the stand-in driver. test_fake_driver.py runs them in a process that has it."""
