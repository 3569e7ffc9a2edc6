"""The drafters, whose tokens the target verifies."""
