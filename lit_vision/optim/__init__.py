"""Parameter groups and the learning-rate schedule."""
