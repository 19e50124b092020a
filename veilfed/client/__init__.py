"""The way in from a notebook: one object that asks a federation questions."""
