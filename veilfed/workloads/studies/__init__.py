"""Questions other than training. One file a study."""
