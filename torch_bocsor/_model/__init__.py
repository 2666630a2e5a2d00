"""The user's model: eval mode, probing, batched forward passes and the meaning of its outputs."""
