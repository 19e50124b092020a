"""What a run asks of the sites, and what it makes of the sums: training, or a study."""
