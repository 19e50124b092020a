"""A federation that stands for many runs: its sites, its coordinator and its analysts."""
