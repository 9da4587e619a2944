"""Runs and submits jobs from Python. The `fedferry` program does the work, so a notebook gets what a shell does."""
