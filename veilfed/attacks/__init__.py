"""Attacks on a simulated run, which measure what it leaks."""
