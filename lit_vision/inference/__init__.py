"""Prediction, saliency maps and export."""
