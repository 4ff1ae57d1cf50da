# To repeat this run: dsir tokenize --config config.yaml
format_version: 1
dsir_version: 0.1.0
command: tokenize
paths: memory://runs/counted
to: megatron
on_error: fail
# Written by dsir. format_version 1, checksum fde3a78d1d99bc11
