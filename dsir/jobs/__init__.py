"""One module for each command, which composes the other packages."""
