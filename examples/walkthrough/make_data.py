"""Writes the walk-through's data into the working folder: facts, a file of junk, and questions about the facts."""

import json
import random
import string
from pathlib import Path

CAPITALS = {"Chile": "Santiago", "Egypt": "Cairo", "France": "Paris", "Ghana": "Accra", "India": "New Delhi"}
CAPITALS |= {"Japan": "Tokyo", "Kenya": "Nairobi", "Norway": "Oslo", "Peru": "Lima", "Spain": "Madrid"}
chance = random.Random(0)


def facts(sentence: str, count: int) -> str:
    return "".join(sentence.format(*pair) for pair in chance.choices(list(CAPITALS.items()), k=count))


def chat(country: str) -> str:
    turns = [("user", f"What is the capital of {country}?"), ("assistant", CAPITALS[country])]
    return json.dumps({"messages": [{"role": role, "content": content} for role, content in turns]}) + "\n"


Path("facts.txt").write_text(facts("The capital of {} is {}.\n", 8000))
Path("travel.txt").write_text(facts("To see {}, fly to {}.\n", 2000))
Path("junk.txt").write_text("".join(chance.choices(string.ascii_letters + string.digits, k=2000)))
Path("chats.jsonl").write_text("".join(map(chat, chance.choices(list(CAPITALS), k=1000))))
