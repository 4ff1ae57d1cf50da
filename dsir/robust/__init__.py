"""Rules that move weight towards the groups on which a model does worst. Arrays in, arrays out."""
