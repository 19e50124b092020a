"""What a site and a coordinator do in a round, whatever carries the packets."""
