"""Write tokenizer/tokenizer.json: 1,000 byte pairs of GPT-2's kind, learned from pool/."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

HERE = Path(__file__).parent

lines = [line for path in sorted(HERE.glob("pool/*.jsonl")) for line in path.read_bytes().splitlines()]
tokenizer = Tokenizer(models.BPE())
tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
tokenizer.decoder = decoders.ByteLevel()
trainer = trainers.BpeTrainer(
    vocab_size=1000, special_tokens=["<|endoftext|>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
)
tokenizer.train_from_iterator((json.loads(line)["text"] for line in lines), trainer)
(HERE / "tokenizer").mkdir(exist_ok=True)
tokenizer.save(str(HERE / "tokenizer/tokenizer.json"), pretty=False)
