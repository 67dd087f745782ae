"""Plain `nn.Module`s that depend on torch alone."""
