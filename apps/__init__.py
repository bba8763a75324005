"""Pipelines, models and commands, built from the public language alone."""
