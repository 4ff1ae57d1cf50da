"""The `dsir` command: each module parses flags, calls one function of `dsir` and prints."""
