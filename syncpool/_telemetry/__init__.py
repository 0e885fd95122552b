"""What the exporters share: the list of metrics, and the registry that gathers them."""
