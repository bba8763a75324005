"""Passes over the statements of one kernel."""
