"""Readers turn a `LayoutSpec` into a `SampleList`. They follow the spec, and infer nothing."""
