"""Private statistics and model evaluation, as one masked sum of counts."""
