"""The steps of `dsir mix`: its options, the domains and their text, and the training runs."""
