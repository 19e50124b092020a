"""`describe`, `crosstab` and `kaplan_meier`."""
