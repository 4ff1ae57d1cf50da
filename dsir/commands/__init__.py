"""One module for each command, with the configs and the run steps that they share."""
