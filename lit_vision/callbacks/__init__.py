"""Training features, each as one Lightning callback."""
