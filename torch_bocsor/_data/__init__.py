"""Validate the user's data and arguments once, and convert them to flat tensors."""
