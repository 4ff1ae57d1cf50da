"""Write the synthetic pool and targets beside this file, or into the folder given.

    python sample_data/generate.py [FOLDER]

Each domain is a small grammar: in a template, <name> stands for one of the choices under that name.
"""

import json
import random
import re
import sys
from pathlib import Path

SEED = 2023
POOL = {"forum": 560, "recipes": 320, "weather": 200, "code": 140, "contracts": 100, "astronomy": 60}
TARGETS = {"contracts": 60, "astronomy": 40}

SHARED = {
    "n": "2|3|4|5|6|8|10|12|15|20|24|30|45|60|90",
    "day": "Monday|Tuesday|Wednesday|Thursday|Friday|Saturday|Sunday",
    "aside": "There is more to say about this later.|That is not always the case.|The same goes for the rest."
    "|It is worth keeping in mind.|Most of the time this is enough.|Nothing else has changed.",
}
DOMAINS = {
    "forum": {
        "sentence": "<opener> my <thing> <trouble> again on <day>.|Has anyone tried to <fix> the <thing>?"
        "|<opener> I had to <fix> it <n> times, <mood>|Mine <trouble> too, so I got a new <thing>."
        '|They told me to "just <fix> it", <mood>|Edit: the <thing> <trouble> after <n> minutes. <mood>',
        "opener": "Honestly,|Ok so|No joke,|Long story short,|For what it's worth,|Not gonna lie,",
        "thing": "bike|phone|router|kettle|laptop|washing machine|doorbell|printer|scooter|telly|camera",
        "trouble": "broke|froze|started beeping|died|fell over|stopped charging|leaked|kept restarting",
        "fix": "reset|unplug|return|clean|shake|update|oil|replace|take apart",
        "mood": "lol|ugh...|thanks!|any ideas??|so annoying.|wish me luck 🤞|never again 🙃",
    },
    "recipes": {
        "sentence": "<cut> the <food> and <cook> for <n> minutes, until <done>.|Season with <spice> and <spice>."
        "|Warm <n> tablespoons of <fat> in a <pan>.|Add the <food>, stir in the <spice>, and cover the <pan>."
        "|Serve hot with <food> and a little <fat>.|<cook> the <food> at 180 °C if you like it <done>.",
        "cut": "Chop|Slice|Dice|Peel|Grate|Rinse|Halve|Crush",
        "cook": "simmer|roast|sauté|steam|braise|bake|poach|grill",
        "food": "onions|leeks|carrots|lentils|mushrooms|potatoes|jalapeños|tomatoes|chickpeas|pears|rice",
        "done": "golden|tender|crisp|fragrant|thick|soft|bubbling",
        "spice": "salt|pepper|cumin|thyme|paprika|ginger|nutmeg|parsley|lemon zest",
        "fat": "butter|olive oil|crème fraîche|ghee|yoghurt",
        "pan": "skillet|saucepan|casserole|wok|roasting tin",
    },
    "weather": {
        "sentence": "<sky> will spread across the <place> on <day> <time>.|Highs near <n> degrees in the <place>."
        "|Winds <wind> at <n> to <n> knots, <trend> by <time>.|<sky> in the <place>, <trend> later."
        "|A <front> brings a <n> percent chance of showers.|Visibility is poor along the <place>.",
        "sky": "Rain|Fog|Sleet|Low cloud|Drizzle|Snow|Hazy sunshine|Thunderstorms|Frost",
        "place": "coast|northern hills|valleys|islands|eastern plains|estuary|uplands",
        "time": "morning|afternoon|evening|night",
        "wind": "northerly|southwesterly|easterly|variable|gusting",
        "trend": "easing|clearing|freshening|veering|turning colder",
        "front": "cold front|warm front|trough|weak ridge|deep depression",
    },
    "code": {
        "sentence": "def <verb>_<noun>(<noun>, <noun>=None):\n|    if not <noun>:\n        raise <error>('<noun>')\n"
        "|    for <noun> in self.<noun>s:\n        <noun>.<verb>(<n>)\n|    <noun> = <verb>(<noun>[<n>:])\n"
        '|    return {"<noun>": len(<noun>)}\n|    # <verb> the <noun> before we <verb> it\n',
        "verb": "parse|load|flush|merge|close|encode|retry|sort|append|lock",
        "noun": "buffer|node|queue|socket|header|cache|index|token|request|path|config",
        "error": "ValueError|KeyError|TimeoutError|OSError",
    },
    "contracts": {
        "sentence": "The <party> shall <duty> within <n> days of <event>.|<proviso>, the <party> may <right>."
        "|Nothing in § <n> limits the liability of the <party> for <harm>.|Notice of <event> shall be in writing."
        "|The <party> shall indemnify the <party> against <harm> arising under clause <n>(<n>).",
        "party": "Tenant|Landlord|Supplier|Purchaser|Licensee|Guarantor|Contractor",
        "duty": "pay all sums due|remedy the breach|deliver the goods|vacate the premises|furnish an account",
        "event": "termination|written demand|the effective date|any default|assignment|completion",
        "proviso": "Subject to clause <n>|Notwithstanding the foregoing|Unless otherwise agreed|Without prejudice",
        "right": "terminate this Agreement|withhold payment|seek arbitration|assign its rights|waive the fee",
        "harm": "negligence|fraud|consequential loss|third-party claims|wilful misconduct",
    },
    "astronomy": {
        "sentence": "We <measure> the <quantity> of <n> <bodies> with the <tool>."
        "|The <quantity> of these <bodies> <relation> their <quantity> (<n> ± <n> σ)."
        "|<bodies> beyond <n> parsecs show an excess of <light>.|Our <tool> resolves <light> near <n> μm.",
        "measure": "measure|constrain|model|estimate|survey",
        "quantity": "luminosity|redshift|metallicity|orbital period|radial velocity|mass|parallax",
        "bodies": "white dwarfs|quasars|exoplanets|pulsars|globular clusters|spiral galaxies|red giants",
        "tool": "spectrograph|interferometer|space telescope|radio array|coronagraph",
        "relation": "scales with|declines with|is independent of|traces",
        "light": "infrared emission|X-ray flux|hydrogen absorption|polarised light",
    },
}


def expand(name, grammar, rng):
    # Earlier choices are likelier, as common words are.
    choices = grammar[name].split("|")
    template = choices[int(len(choices) * rng.random() ** 1.5)]
    return re.sub(r"<(\w+)>", lambda slot: expand(slot[1], grammar, rng), template)


def document(domain, rng):
    grammar = SHARED | DOMAINS[domain]
    length = 6 + int(26 * rng.random() ** 1.5)
    if domain == "code":
        return "".join(expand("sentence", grammar, rng) for _ in range(length))
    sentences = [expand("aside" if rng.random() < 0.15 else "sentence", grammar, rng) for _ in range(length)]
    return "".join(s[0].upper() + s[1:] + ("\n\n" if rng.random() < 0.2 else " ") for s in sentences).strip()


def main(folder):
    rng = random.Random(SEED)
    for split, sizes in (("pool", POOL), ("target", TARGETS)):
        (folder / split).mkdir(parents=True, exist_ok=True)
        for domain, size in sizes.items():
            with open(folder / split / f"{domain}.jsonl", "w", encoding="utf-8", newline="\n") as file:
                for k in range(size):
                    row = {"id": f"{split}-{domain}-{k}", "text": document(domain, rng)}
                    print(json.dumps(row | {"meta": {"domain": domain}}, ensure_ascii=False), file=file)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
