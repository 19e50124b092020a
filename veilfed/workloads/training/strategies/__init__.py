"""What a site puts in the vector, and what is done with the sum. One file an algorithm."""
