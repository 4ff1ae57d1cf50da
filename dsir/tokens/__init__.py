"""A trainer's tokens: its tokenizer, and the files in which it reads them."""
