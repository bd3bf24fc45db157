"""Dataset loading, splits, class name matching and image preprocessing."""
