"""An additive model, boosted on noised histograms. It needs no torch."""
