"""The implementations that lit_vision is compared with. Only `bare_loop` imports lit_vision."""
