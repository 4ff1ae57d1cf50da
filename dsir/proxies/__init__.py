"""The small language models that `dsir mix`, `compare` and `sweep` train."""
