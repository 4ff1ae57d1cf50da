"""The model, sampling keys, budgets and the cut-off. Arrays in, arrays out."""
