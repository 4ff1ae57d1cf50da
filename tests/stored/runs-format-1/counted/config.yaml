# To repeat this run: dsir blend --config config.yaml
format_version: 1
dsir_version: 0.1.0
command: blend
weights: memory://runs/mix/weights.json
tokens: 1000
tokenizer: memory://runs/tokenizer.json
validation: 1
dedupe: true
decontaminate: true
seed: 0
on_error: fail
# Written by dsir. format_version 1, checksum cae18936765ad2ca
