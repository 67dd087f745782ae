"""Layout detection: from a path and `ReaderOptions` to a `LayoutSpec`."""
