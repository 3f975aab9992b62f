"""The workloads. Prompts are new on every run, so no cache helps, except where a prefix is shared on purpose."""

import random
from typing import NamedTuple

WORDS = (  # each is one token, with its leading space, in the usual vocabularies
    "time year people way day man thing woman life child world school state family student group "
    "country problem hand part place case week company system program question work government "
    "number night point home water room mother area money story fact month right study book eye "
    "job word business issue side kind head house service friend father power hour game line end"
).split()


class Workload(NamedTuple):
    clients: int
    requests: int
    shared_tokens: int
    own_tokens: int
    new_tokens: int


WORKLOADS = {
    "single": Workload(clients=1, requests=3, shared_tokens=0, own_tokens=64, new_tokens=128),
    "busy": Workload(clients=16, requests=32, shared_tokens=0, own_tokens=128, new_tokens=128),
    "long": Workload(clients=1, requests=3, shared_tokens=0, own_tokens=2000, new_tokens=32),
    "shared": Workload(clients=16, requests=32, shared_tokens=1000, own_tokens=32, new_tokens=64),
}

PASSAGES = [
    "The ferry leaves the north quay at seven and reaches the island a little before nine. Passengers "
    "with bicycles should board first, because the racks stand behind the cargo deck. In winter the "
    "cafe is closed, and the crossing may be cancelled at short notice when the wind turns to the west. "
    "Tickets bought on Monday stay valid for the rest of the week, and children travel free.",
    "Before you replace the filter, switch off the pump and close both valves. Let the housing drain "
    "into a bucket, then turn it to the left until it comes free. Rinse the seal, check it for cracks, "
    "and grease it lightly. The new filter must be changed again on Monday if the water stays cloudy, "
    "and the date of each change belongs in the book that hangs beside the tank.",
    "The committee met on Monday to discuss the repair of the library roof. Two builders had sent "
    "estimates, and the cheaper one could not start until the spring. Members agreed to move the local "
    "history collection to the ground floor in the meantime, to ask the county for a grant, and to "
    "publish the full accounts in the next newsletter so that every reader can see them.",
]
FIELDS = [
    "mentions_a_day_of_the_week",
    "contains_safety_instructions",
    "describes_a_public_meeting",
    "refers_to_money_or_prices",
]
SCHEMA = {
    "type": "object",
    "properties": {field: {"type": "boolean"} for field in FIELDS},
    "required": FIELDS,
    "additionalProperties": False,
}
TASKS = {
    "edit": ("Repeat this text word for word, but write Friday in place of Monday.", {}),
    "json": (
        "Describe this text in JSON.",
        {"response_format": {"type": "json_schema", "json_schema": {"name": "facts", "schema": SCHEMA}}},
    ),
}
# For `chat`, whose replies have nothing to copy from their prompts.
QUESTIONS = [
    "Explain to a new cook why bread dough has to rest, and what goes wrong if it does not.",
    "Write a Python function that merges overlapping intervals, and say how it works.",
    "Draft a short, polite email that asks a landlord to repair a leaking tap.",
]


# Beside WORKLOADS: `mixed` sends one prompt of `long` into these streams, and reports on the streams.
MIXED = Workload(clients=4, requests=4, shared_tokens=0, own_tokens=32, new_tokens=128)
# At temperature 1, so that drafts taken from the prompt cannot flatter the result.
SAMPLING = {"temperature": 1.0, "top_p": 0.95, "top_k": 40, "ignore_eos": True}


def prompts(workload: Workload, rng: random.Random) -> list[str]:
    shared = rng.choices(WORDS, k=workload.shared_tokens)
    return [" ".join(shared + rng.choices(WORDS, k=workload.own_tokens)) for _ in range(workload.requests)]


def greedy(messages: list[str], extra: dict) -> list[dict]:
    """In SmolLM2's chat format."""
    chats = [f"<|im_start|>user\n{message}<|im_end|>\n<|im_start|>assistant\n" for message in messages]
    return [{"prompt": chat, "max_tokens": 128, "temperature": 0, **extra} for chat in chats]


def requests(name: str, rng: random.Random) -> tuple[int, list[dict]]:
    """The number of clients, and the bodies that they share out."""
    if name == "chat":
        return 1, greedy(QUESTIONS, {})
    if name in TASKS:
        task, extra = TASKS[name]
        return 1, greedy([f"{task}\n\n{text}" for text in PASSAGES], extra)
    workload = MIXED if name == "mixed" else WORKLOADS[name]
    bodies = [{"prompt": prompt, "max_tokens": workload.new_tokens, **SAMPLING} for prompt in prompts(workload, rng)]
    return workload.clients, bodies
