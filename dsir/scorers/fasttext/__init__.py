"""fastText classifiers: reading their files, folding them to one label, and scoring with the result."""
