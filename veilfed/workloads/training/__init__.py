"""Training a model: each round, sites take private steps as a strategy directs."""
