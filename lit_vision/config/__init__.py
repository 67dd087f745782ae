"""Settings: parsing and comparing them, and building a model from them."""
