"""The `swift-guard` command."""
