"""Layout that all figures share: text metrics, colour scales, panels and their placement."""
