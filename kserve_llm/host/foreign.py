"""The flags of KServe's Hugging Face runtime and of vLLM. Each is honoured, accepted with a note, or refused.

No message here repeats a value, since some hold secrets.
"""

import argparse
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# It changes the flags, and may return a note for the log. It refuses with `ValueError`.
Effect = Callable[[argparse.Namespace, Any], str | None]


@dataclass(frozen=True)
class _Row:
    """Flags that have one effect. Their names are written as their own servers write them."""

    names: str
    effect: Effect
    nargs: int | str | None = None  # 0 for a switch


def unquoted(word: str) -> str:
    """Manifests often keep the quotes that were meant for a shell."""
    return word[1:-1] if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"" else word


def _json(text: str, kind: type) -> Any:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, kind):
        raise ValueError(f"takes a JSON {'object' if kind is dict else 'list'}")
    return value


def _count(text: str) -> int:
    """In vLLM, 32k is 32,000 and 32K is 32,768."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])|-?\d+", text.strip())):
        raise ValueError("takes a whole number, such as 8192 or 8K")
    if not match[2]:
        return int(text)
    return int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** (1 + "kmgt".index(match[2].lower())))


def _length(text: str) -> int | None:
    return None if text in ("auto", "-1") else _count(text)


def _lora_module(word: str) -> str:
    if not (word := unquoted(word)).startswith("{"):
        return word
    module = _json(word, dict)
    name, path = module.get("name"), module.get("path")
    if not (isinstance(name, str) and isinstance(path, str)) or "=" in name:
        raise ValueError('takes name=path, or JSON with a "path" and a "name" that has no =')
    return f"{name}={path}"


def _spelled(**ours: str) -> Callable[[str], str]:
    return lambda value: ours.get(value, value)


# For flags of ours that they have too: from any of their spellings of a value to ours.
READERS: dict[str, Callable[[str], Any]] = {
    "dtype": _spelled(half="float16", float="float32"),
    "kv_cache_dtype": _spelled(fp8_e4m3="fp8"),
    "lora_modules": _lora_module,
    "max_model_len": _length,
    "max_num_batched_tokens": _count,
}


def _sets(setting: str, read: Callable[[Any], Any] = str) -> Effect:
    return lambda flags, value: setattr(flags, setting, read(value))


def _exports(variable: str) -> Effect:
    return lambda flags, value: os.environ.update({variable: value})


def _yields_to(setting: str, read: Callable[[str], Any] = str) -> Effect:
    """The stock runtime ignores these, so a service that has both flags must go on following ours."""
    return lambda flags, value: flags.fallbacks.update({setting: read(value)})


def _noted(note: str) -> Effect:
    return lambda flags, value: note


def _refused(names: str, advice: str, harmless: str | None = None) -> _Row:
    """With `harmless`, the flag passes where it has that value."""

    def refuse(flags: argparse.Namespace, value: Any) -> str:
        if value != harmless:
            raise ValueError(f"is not supported: {advice}")
        return "that is the default"

    return _Row(names, refuse, "*" if harmless is None else None)


def _api_keys(flags: argparse.Namespace, keys: list[str]) -> None:
    if not all(re.fullmatch(r"[^\s,]+", key) for key in keys):
        raise ValueError("takes keys that are not empty and have no comma or space; --api_key_file takes any")
    os.environ["KSERVE_LLM_API_KEYS"] = ",".join([os.environ.get("KSERVE_LLM_API_KEYS", ""), *keys])


def _traces(flags: argparse.Namespace, url: str) -> None:
    """As in vLLM, it is plain gRPC unless OpenTelemetry's own variables, or https, say otherwise."""
    os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = url
    for name, default in (("PROTOCOL", "grpc"), ("INSECURE", str(not url.startswith("https:")).lower())):
        if not os.environ.get(f"OTEL_EXPORTER_OTLP_{name}"):
            os.environ.setdefault(f"OTEL_EXPORTER_OTLP_TRACES_{name}", default)


def _quantization(flags: argparse.Namespace, method: str) -> str | None:
    if method != "fp8":
        return "a quantized checkpoint is recognized by its files, and --quantize quantizes any other"
    flags.quantize = method
    return None


def _load_format(flags: argparse.Namespace, name: str) -> str | None:
    if name != "dummy":
        return "the format is recognized by the files"
    flags.random_weights = True
    return None


def _generation_config(flags: argparse.Namespace, source: str) -> str:
    if source != "auto":
        raise ValueError("takes only auto: the model's own defaults hold unless --generation_defaults replaces them")
    return "the model's generation_config.json is always read"


def _speculative_model(flags: argparse.Namespace, model: str) -> str | None:
    if model in ("[ngram]", "ngram"):
        return "drafts come from the prompt and the reply by default"
    flags.draft_model = model
    return None


def _speculative_config(flags: argparse.Namespace, text: str) -> str | None:
    settings = _json(text, dict)
    model = str(settings.get("model") or "")
    if not model or settings.get("method") not in (None, "draft_model") or re.search("(?i)eagle|medusa|mtp", model):
        return "drafts come from the prompt and the reply, and from a whole model given as --draft_model"
    flags.draft_revision = settings.get("revision")
    return _speculative_model(flags, model)


def _media_limits(flags: argparse.Namespace, text: str) -> str | None:
    """It is `{"image": 2}` or `{"image": {"count": 2}}`, and was once `image=2,video=0`."""
    limits = _json(text, dict) if text.lstrip().startswith("{") else dict(re.findall(r"(\w+)=(\w*)", text))
    if not limits:
        raise ValueError('takes JSON such as {"image": 2}')
    images = limits.get("image")
    if (count := images.get("count") if isinstance(images, dict) else images) is None:
        return "it gives no count of images, and no other media is served"
    flags.max_images = _count(str(count))
    return None


def _lets_task(**tasks: str | None) -> Effect:
    """None stands for a value that leaves the task to the checkpoint."""

    def choose(flags: argparse.Namespace, value: str) -> str | None:
        if value not in tasks:
            raise ValueError(f"takes one of {', '.join(tasks)}")
        if tasks[value] is None:
            return "the task follows from the checkpoint, or from --task"
        flags.task = tasks[value]
        return None

    return choose


_ALWAYS = _noted("that is always on")
_TUNING = _noted("it tunes vLLM, and this server makes that choice itself")
_FORMAT = _noted("tool calls and thinking are read as the chat template writes them, unless --reply_format is given")
_LOG = _noted("each request but a probe is one line of the log, with its whole text only under --log_text")
_ONE_POD = "a model runs within one pod, so use --tensor_parallel_size, and add replicas"

ROWS = (
    # Honoured
    _Row("--model", _yields_to("model_id")),
    _Row("--revision", _yields_to("model_revision")),
    _Row("--port", _yields_to("http_port", _count)),
    _Row("--served-model-name", _sets("served_names", list), "+"),
    _Row("--max_length", _sets("max_model_len", _length)),
    _Row("-tp", _sets("tensor_parallel_size", _count)),
    _Row("--kv-cache-memory-bytes", _sets("kv_cache_size", _count)),
    _Row("--max-cpu-loras", _sets("max_adapters", _count)),
    _Row("--max-logprobs", _sets("max_top_logprobs", _count)),
    _Row("--shutdown-timeout", _sets("grace_period", _count)),
    _Row("--override-generation-config", _sets("generation_defaults")),
    _Row("--allowed-origins", _sets("cors_origins", lambda text: [*map(str, _json(text, list))])),
    _Row("--enable-log-outputs", _sets("log_text", lambda _: True), 0),
    _Row("--no-trust-remote-code", _sets("trust_remote_code", lambda _: False), 0),
    _Row("--limit-mm-per-prompt", _media_limits),
    _Row("--language-model-only", _sets("max_images", lambda _: 0), 0),
    _Row("--allowed-media-domains", _sets("allow_image_hosts", list), "+"),
    _Row("--api-key", _api_keys, "+"),
    _Row("--hf-token", _exports("HF_TOKEN")),
    _Row("--download-dir", _exports("HF_HUB_CACHE")),
    _Row("--otlp-traces-endpoint", _traces),
    _Row("--quantization -q", _quantization),
    _Row("--load-format", _load_format),
    _Row("--speculative-model", _speculative_model),
    _Row("--speculative-config", _speculative_config),
    _Row("--runner", _lets_task(auto=None, pooling=None, generate="generate")),
    _Row("--convert", _lets_task(auto=None, none=None, embed="embed", classify="classify")),
    # Accepted
    _Row("--enable-prefix-caching --enable-chunked-prefill --enable-auto-tool-choice --enable-reasoning", _ALWAYS, 0),
    _Row("--enable-prompt-tokens-details --enable-request-id-headers", _ALWAYS, 0),
    _Row("--enable-lora", _noted("adapters are served wherever --lora_modules or --adapter_dir names some"), 0),
    _Row("--max-loras", _noted("a step may mix all resident adapters, which --max_adapters limits")),
    _Row("--no-enable-prefix-caching", _noted("the prefix cache stays on; a request's cache_salt keeps it apart"), 0),
    _Row("--tool-call-parser --reasoning-parser --chat-template-content-format", _FORMAT),
    _Row("--disable_log_requests --enable-log-requests --no-enable-log-requests --disable-uvicorn-access-log", _LOG, 0),
    _Row("--max_log_len --disable-access-log-for-endpoints --uvicorn-log-level", _LOG),
    _Row("--disable-log-stats", _noted("statistics are never logged, and are always on /metrics"), 0),
    _Row("--disable-fastapi-docs", _noted("/docs is off unless --enable_docs_url is given"), 0),
    _Row("--collect-detailed-traces", _noted("each trace has the request's phases")),
    _Row("--disable_lower_case", _noted("the checkpoint's own tokenizer decides on case"), 0),
    _Row("--return_token_type_ids", _noted("a model that takes token types always gets them"), 0),
    _Row("--tokenizer-mode --config-format", _noted("the config and the tokenizer are read by transformers")),
    _Row("--generation-config", _generation_config),
    _Row("--seed", _noted("a request that has no seed draws one, which the log gives")),
    _Row("--num-speculative-tokens", _noted("a draft's length follows how often its guesses are right")),
    _Row(
        "--enforce-eager --no-enforce-eager --no-enable-chunked-prefill --enable-expert-parallel --async-scheduling "
        "--no-async-scheduling --disable-custom-all-reduce --disable-cascade-attn --fully-sharded-loras "
        "--disable-frontend-multiprocessing --use-v2-block-manager --calculate-kv-scales",
        _TUNING,
        0,
    ),
    _Row(
        "--block-size --swap-space --prefix-caching-hash-algo --model-loader-extra-config --compilation-config "
        "--distributed-executor-backend --guided-decoding-backend --structured-outputs-config --attention-backend "
        "--max-seq-len-to-capture --max-cudagraph-capture-size --num-scheduler-steps --scheduling-policy --lora-dtype "
        "--max-num-partial-prefills --long-prefill-token-threshold --max-parallel-loading-workers --api-server-count "
        "--ngram-prompt-lookup-max --ngram-prompt-lookup-min --mm-processor-cache-gb --safetensors-load-strategy "
        "--mm-encoder-tp-mode --mamba-cache-mode --num-gpu-blocks-override --optimization-level -O --all2all-backend",
        _TUNING,
    ),
    _Row("--cuda-graph-sizes --cudagraph-capture-sizes", _TUNING, "+"),
    # Refused
    _refused("--tensor_input_names", "this server runs the model itself, so make it the predictor, in Triton's place"),
    _refused("--return_offsets_mapping", "it is for token classification, which the stock runtime serves"),
    _refused("--pipeline-parallel-size -pp --data-parallel-size -dp --nnodes", _ONE_POD, harmless="1"),
    _refused("--kv-transfer-config", "a replica reads its prompts and keeps its cache itself, so add whole replicas"),
    _refused("--kv-events-config", "no cache events are sent, so route with the endpoint picker's prefix-cache-scorer"),
    _refused("--cpu-offload-gb", "weights stay on the device, so use --quantize or more GPUs", harmless="0"),
    _refused("--tokenizer", "put the tokenizer's files in the model's folder"),
    _refused("--code-revision", "the model's code comes from --model_revision"),
    _refused("--hf-overrides --rope-scaling --rope-theta", "change config.json in a copy of the model's folder"),
    _refused("--default-chat-template-kwargs", "set them in --chat_template, or send chat_template_kwargs"),
    _refused("--enable-force-include-usage", "a request asks for that with stream_options.include_usage"),
    _refused("--ssl-ca-certs --ssl-cert-reqs", "check clients' certificates in a proxy, or use --api_key_file"),
    _refused("--enable-ssl-refresh", "the certificate is read once, so restart the pods when it changes"),
    _refused("--mm-processor-kwargs", "--max_image_tokens sets the size that images are scaled to"),
    _refused("--allowed-local-media-path", "a request cannot name a file, so send the image as a data: URL"),
    _refused("--pooler-config --override-pooler-config", "change modules.json in a copy of the model's folder"),
    _refused("--middleware --tool-parser-plugin", "put an LLMModel in a ModelServer of your own"),
    _refused("--root-path", "have the proxy strip its prefix"),
    _refused("--config", "give each setting as a flag"),
)
