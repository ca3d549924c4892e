"""Which ranks hold which part of a gradient."""
