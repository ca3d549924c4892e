"""`swift-guard report`: what a run's folder says of its time."""
