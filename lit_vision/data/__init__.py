"""From a source of labelled images to augmented batches."""
