"""Mixtures of domains: counting the domains, finding and checking their weights, blending and exporting."""
