"""The engines that run a model. `selection.open_engine` chooses among them."""
