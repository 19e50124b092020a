"""Questions other than training."""
