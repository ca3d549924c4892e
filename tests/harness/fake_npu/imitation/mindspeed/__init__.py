"""A small imitation of MindSpeed."""
