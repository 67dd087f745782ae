"""Assignment of samples to splits and folds, with duplicates, groups and lineage."""
