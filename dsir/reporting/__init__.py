"""Figures that say how close a selection is to its target."""
