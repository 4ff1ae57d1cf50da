"""Write the synthetic treebank into trees/ beside this file, or into that of the folder given.

python sample_data/generate_trees.py [FOLDER]
"""

import random
import sys
from dataclasses import dataclass, field
from pathlib import Path

SEED = 2022
SIZES = {"train": 40, "dev": 20, "test": 40}
WORDS = {
    "DET": "the a this every",
    "ADJ": "old bright narrow quiet heavy green",
    "NOUN": "miller boat river letter garden lantern horse bridge teacher window road basket",
    "PRON": "she he someone",
    "VERB": "saw carried found painted followed mended",
    "ADV": "slowly often again",
    "ADP": "near with behind",
    "CCONJ": "and or",
    "PUNCT": ".",
}


@dataclass(eq=False)
class Node:
    form: str
    tag: str
    label: str
    before: list = field(default_factory=list)
    after: list = field(default_factory=list)

    def in_order(self, head=None):
        for child in self.before:
            yield from child.in_order(self)
        yield self, head
        for child in self.after:
            yield from child.in_order(self)


def word(rng, tag, label):
    return Node(rng.choice(WORDS[tag].split()), tag, label)


def phrase(rng, label, *markers):
    noun = word(rng, "NOUN", label)
    noun.before = [*markers, word(rng, "DET", "det")]
    while rng.random() < 0.3:
        noun.before.append(word(rng, "ADJ", "amod"))
    if rng.random() < 0.25:  # mostly "of", but some attachments cannot be told from the words
        case = Node("of", "ADP", "case") if rng.random() < 0.8 else word(rng, "ADP", "case")
        noun.after.append(phrase(rng, "nmod", case))
    elif rng.random() < 0.1:
        noun.after.append(phrase(rng, "conj", word(rng, "CCONJ", "cc")))
    return noun


def sentence(rng):
    verb = word(rng, "VERB", "root")
    verb.before = [word(rng, "PRON", "nsubj") if rng.random() < 0.4 else phrase(rng, "nsubj")]
    verb.after = [phrase(rng, "obj")]
    if rng.random() < 0.3:
        verb.before.append(word(rng, "ADV", "advmod"))
    if rng.random() < 0.5:
        verb.after.append(phrase(rng, "obl", word(rng, "ADP", "case")))
    verb.after.append(word(rng, "PUNCT", "punct"))
    return list(verb.in_order())


def main(folder):
    rng = random.Random(SEED)
    (folder / "trees").mkdir(parents=True, exist_ok=True)
    for split, size in SIZES.items():
        with open(folder / "trees" / f"{split}.conllu", "w", encoding="utf-8", newline="\n") as file:
            for k in range(size):
                arcs = sentence(rng)
                numbers = {None: 0} | {node: number for number, (node, _) in enumerate(arcs, 1)}
                print(f"# sent_id = {split}-{k}\n# text =", *(node.form for node, _ in arcs), file=file)
                for node, head in arcs:
                    columns = numbers[node], node.form, "_", node.tag, "_", "_", numbers[head], node.label
                    print(*columns, "_", "_", sep="\t", file=file)
                print(file=file)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
