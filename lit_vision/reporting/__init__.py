"""HTML reports, TensorBoard images and console summaries."""
