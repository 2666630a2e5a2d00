"""Step 2: the samples to explain, and their partners in the other class."""
