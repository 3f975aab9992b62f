"""How many real JSON Schemas are served, and whether their grammars agree with the labelled instances.

    python -m benchmarks.schemas schemas.jsonl [--model NAME] [--url http://localhost:8080]

Each line of the file is {"name", "schema", "valid": [...], "invalid": [...]}. An instance is accepted when each of its
tokens, and then EOS, is in the mask. With --url, a running server also writes a reply for each schema, and those that
finish are checked with jsonschema. Exits with 1 if anything invalid gets through.
"""

import argparse
import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import jsonschema
from transformers import AutoTokenizer

from kserve_llm.errors import InvalidRequest
from kserve_llm.sampling.grammar import Grammars
from kserve_llm.service.constraints.compiler import Compiler
from kserve_llm.service.request import Constraint


def accepts(guide, tokens, eos):
    for token in [*tokens, eos]:
        if not guide.masks([])[0, token // 32] >> token % 32 & 1:
            return False
        if token != eos:
            guide.accept(token)
    return True


def check_masks(cases, model):
    """Return the counts, a line for each refusal or disagreement, and the cases that are served."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    size, eos = len(tokenizer), tokenizer.eos_token_id
    compiler = Compiler(tokenizer.backend_tokenizer.to_str(), size, {eos})
    grammars = Grammars(model, size, {eos}, trust_remote_code=False)
    counts, notes, served = Counter(schemas=len(cases)), [], []
    for case in cases:
        try:
            spec = compiler.compile(Constraint("json", case["schema"], "schema"), None).grammar
        except InvalidRequest as error:
            notes.append(f"refused {case['name']}: {error}")
            continue
        served.append(case)
        for label in ("valid", "invalid"):
            for instance in case[label]:
                tokens = grammars.vocabulary().tokenize_str(json.dumps(instance, ensure_ascii=False))
                outcome = (
                    f"{label} {'accepted' if accepts(grammars.compile(spec).result(), tokens, eos) else 'rejected'}"
                )
                counts[outcome] += 1
                if outcome in ("valid rejected", "invalid accepted"):
                    notes.append(f"{outcome} {case['name']}")
    counts["served"] = len(served)
    return counts, notes, served


def check_replies(cases, url, max_tokens):
    """Return the counts, and a line for each reply that failed or is invalid."""

    def outcome(case):
        body = {
            "messages": [{"role": "user", "content": "Write a short example, as JSON."}],
            "response_format": {"type": "json_schema", "json_schema": {"name": "example", "schema": case["schema"]}},
            "max_tokens": max_tokens,
            "temperature": 0.7,
            "seed": 0,
        }
        response = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=None)
        if response.is_error:
            return "failed", response.text
        choice = response.json()["choices"][0]
        if choice["finish_reason"] == "length":
            return "cut", ""
        validator = jsonschema.validators.validator_for(case["schema"], jsonschema.Draft202012Validator)
        try:
            validator(case["schema"]).validate(json.loads(choice["message"]["content"]))
        except (ValueError, jsonschema.ValidationError):
            return "invalid", choice["message"]["content"]
        return "valid", ""

    with ThreadPoolExecutor(16) as pool:
        outcomes = list(pool.map(outcome, cases))
    notes = [f"reply {kind} {case['name']}: {text}" for case, (kind, text) in zip(cases, outcomes, strict=True) if text]
    return Counter(f"replies {kind}" for kind, _ in outcomes), notes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer to use")
    parser.add_argument("--url", help="a running server")
    parser.add_argument("--max_tokens", type=int, default=256)
    args = parser.parse_args()
    cases = [json.loads(line) for line in args.file.read_bytes().splitlines() if line.strip()]
    counts, notes, served = check_masks(cases, args.model)
    shown = ["schemas", "served", "valid accepted", "valid rejected", "invalid rejected", "invalid accepted"]
    if args.url:
        more_counts, more_notes = check_replies(served, args.url, args.max_tokens)
        counts, notes = counts + more_counts, notes + more_notes
        shown += ["replies valid", "replies invalid", "replies cut", "replies failed"]
    print(*notes, "", *(f"{name:18}{counts[name]:5}" for name in shown), sep="\n")
    return 1 if counts["invalid accepted"] or counts["replies invalid"] else 0


if __name__ == "__main__":
    sys.exit(main())
