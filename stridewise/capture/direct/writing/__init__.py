"""The second half of an entry: what it does once its guards have passed."""
