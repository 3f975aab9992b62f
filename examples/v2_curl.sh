#!/bin/sh
# V2 generate with curl. Usage: v2_curl.sh [URL] [MODEL]
set -eu
model="${1:-http://localhost:8080}/v2/models/${2:-SmolLM2-360M-Instruct}"

# One reply, with its finish reason and each token's logprob.
curl --silent --show-error --fail-with-body "$model/generate" \
  -d '{"text_input": "The capital of France is", "parameters": {"max_tokens": 8, "temperature": 0, "details": true}}'
echo

# The same, one token an event. The last event has "details".
curl --silent --show-error --fail-with-body --no-buffer "$model/generate_stream" \
  -d '{"text_input": "The capital of France is", "parameters": {"max_tokens": 8, "temperature": 0}}'
