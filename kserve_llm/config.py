"""Every setting, once. Each field is a flag of the same name and a keyword of `LLMModel`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from kserve_llm.errors import StartupError
from kserve_llm.types import OTHER_TASKS, TASK_NAMES, Task

T = TypeVar("T")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from Kubernetes' spellings: 512Mi, 4GiB, 2G."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]i?)?b?", str(size).strip().lower())
    if not match:
        raise ValueError(f"must be a size such as 512Mi or 4Gi, got {size!r}")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def _setting(default: T, text: str, **rules: Any) -> T:
    """Rules: `choices`, `minimum`, `maximum`, and `size` for a number of bytes."""
    return field(default_factory=lambda: default, metadata={"help": text, "default": default, **rules})


def _limit(default: int, text: str, **rules: Any) -> int:
    return _setting(default, text, minimum=1, **rules)


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """What the engine's process needs. None means: chosen from the model and the hardware."""

    model_id: str | None = _setting(None, "Hub name, folder or GGUF file. Without it, --model_dir is served.")
    model_dir: str = _setting("/mnt/models", "Folder where KServe puts the model.")
    model_revision: str | None = _setting(None, "Hub branch, tag or commit.")
    tokenizer_revision: str | None = _setting(None, "The tokenizer's own --model_revision.", hidden=True)
    task: str = _setting("auto", f"One of {', '.join(Task)}. auto asks the checkpoint.")
    backend: str = _setting(
        "auto",
        "huggingface cuts long inputs to embed or classify, where they would be refused.",
        choices=("auto", "huggingface", "vllm"),
        hidden=True,
    )
    return_probabilities: bool = _setting(False, "A classifier gives each class's probability.", hidden=True)
    return_raw_logits: bool = _setting(False, "A classifier gives each class's logit.", hidden=True)
    gguf_file: str | None = _setting(None, "Which of several GGUF files, by its name or a type such as Q4_K_M.")
    trust_remote_code: bool = _setting(False, "Run the model's own Python code, and kernels from the hub.")
    allow_pickle: bool = _setting(False, "Load pickled weights (.bin), which can run code.")
    random_weights: bool = _setting(False, "Make up the weights from config.json alone, for benchmarks.")
    device: str = _setting("auto", "cpu, cuda or cuda:N. auto takes CUDA where there is one.")
    dtype: str = _setting(
        "auto", "Type of the weights and the KV cache.", choices=("auto", "bfloat16", "float16", "float32")
    )
    quantize: str | None = _setting(None, "Quantize the weights while loading.", choices=("int8", "int4", "fp8"))
    kernels: str = _setting(
        "auto", "Force a set of kernels.", choices=("auto", "avx512", "avx2", "i8mm", "neon", "triton", "reference")
    )
    model_path: str = _setting("auto", "Force a way to run the model.", choices=("auto", "fused", "packed", "fallback"))
    threads: int | None = _setting(None, "Compute threads. By default the cgroup's CPU quota.", minimum=1)
    tensor_parallel_size: int | None = _setting(
        None, "Devices that the model is split over. By default one, or all GPUs where it does not fit one.", minimum=1
    )
    batch_invariant: bool = _setting(False, "On CUDA, give the same bits under any load, at some cost in speed.")
    speculation: bool = _setting(True, "Do not draft tokens from the prompt, the reply and the grammar.")
    draft_model: str | None = _setting(None, "Small model of the same vocabulary that drafts too, as --model_id.")
    draft_revision: str | None = _setting(None, "The draft model's --model_revision.")
    draft_gguf_file: str | None = _setting(None, "The draft model's --gguf_file.")
    max_model_len: int | None = _setting(None, "Most tokens in a prompt plus its reply.", minimum=2)
    max_num_seqs: int | None = _setting(None, "Most sequences that run at once.", minimum=1)
    max_num_batched_tokens: int | None = _setting(None, "Most tokens in one step.", minimum=1)
    kv_cache_size: int | None = _setting(None, "Memory for the KV cache, such as 4Gi.", size=True, minimum=1)
    kv_cache_dtype: str = _setting(
        "auto", "fp8 halves the KV cache's bytes, on GPUs that have the type.", choices=("auto", "fp8")
    )
    gpu_memory_utilization: float = _setting(0.9, "Share of the GPU's memory to use.", minimum=0.01, maximum=1)
    max_images: int = _setting(100, "Most images in a request. 0 leaves the vision tower unloaded.", minimum=0)
    max_image_tokens: int | None = _setting(None, "Tokens that a larger image is scaled down to.", minimum=1)
    image_cache_size: int | None = _setting(None, "Memory for encoded images, such as 1Gi.", size=True, minimum=1)
    adapter_memory: int | None = _setting(None, "Memory for resident adapters, such as 1Gi.", size=True, minimum=1)
    max_adapters: int = _limit(128, "Most adapters that are resident at once.")
    max_lora_rank: int = _limit(256, "Highest rank of an adapter.")
    max_adapter_tokenizers: int = _limit(8, "Most tokenizers of adapters that are kept, where they differ.")
    adapter_dir: str | None = _setting(None, "Folder of adapters, as <name>/ or <name>/<version>/.")
    lora_modules: Sequence[str] = _setting((), "Adapters to load at start-up, as name=path.")
    allow_hub_adapters: Sequence[str] = _setting((), "Patterns of hub adapters that requests may load, as org/*.")
    enable_adapter_routes: bool = _setting(False, "Open the routes that load and unload adapters.")
    logits_processors: Sequence[str] = _setting((), "Processors that requests may name, as file.py:Name.")

    @property
    def source(self) -> str:
        return self.model_id or self.model_dir

    @property
    def shown_source(self) -> str:
        """For messages: an address without its password or its query, which may hold a signature."""
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", self.source) if "://" in self.source else self.source

    @property
    def serves_adapters(self) -> bool:
        return bool(self.adapter_dir or self.lora_modules or self.allow_hub_adapters or self.enable_adapter_routes)

    def __post_init__(self) -> None:
        for setting in fields(self):
            try:
                object.__setattr__(self, setting.name, _checked(getattr(self, setting.name), setting.metadata))
            except ValueError as error:
                raise StartupError(f"--{setting.name} {error}") from None
        if self.task in OTHER_TASKS:
            raise StartupError(f"--task {self.task} is not an LLM server's job: use KServe's Hugging Face runtime")
        if self.task not in ("auto", *TASK_NAMES):
            raise StartupError(f"--task must be one of auto, {', '.join(Task)}, got {self.task!r}")
        if self.return_probabilities and self.return_raw_logits:
            raise StartupError("--return_probabilities cannot go with --return_raw_logits")
        if self.draft_model and not self.speculation:
            raise StartupError("--draft_model is for speculation, so it cannot go with --no_speculation")
        for name in ("draft_revision", "draft_gguf_file"):
            if getattr(self, name) and not self.draft_model:
                raise StartupError(f"--{name} needs --draft_model")


@dataclass(frozen=True, kw_only=True)
class Config(EngineConfig):
    """The engine's settings, and those of the server in front of it."""

    model_version: str = _setting("1", "Version in V2 routes and replies.")
    model_alias: Sequence[str] = _setting((), "More names for the model. * answers to any name.")
    adapter_base: Sequence[str] = _setting((), "More names that adapters may give as their base model.")
    generation_defaults: Mapping[str, Any] | str = _setting(
        {}, "Parameters that requests leave out, as JSON or a file."
    )
    chat_template: str | None = _setting(None, "Jinja chat template, or its file, in place of the model's.")
    reply_format: str = _setting("auto", "How the model writes thinking and tool calls. auto asks its template.")
    allow_control_tokens: bool = _setting(False, "Encode control tokens in users' and tools' text as those tokens.")
    disable_special_tokens: bool = _setting(False, "Add no BOS or the like, unless a request asks.", hidden=True)
    log_text: bool = _setting(False, "Log prompts and outputs.")
    log_json: bool = _setting(False, "Write logs as JSON lines.")
    api_key_file: str | None = _setting(None, "File of API keys, one a line. KSERVE_LLM_API_KEYS adds more.")
    tenants_file: str | None = _setting(None, "YAML file of tenants, with their keys, weights and limits.")
    cors_origins: Sequence[str] = _setting((), "Origins that browsers may call from.")
    allow_image_hosts: Sequence[str] = _setting((), "Hosts that images may be fetched from, as *.example.com.")
    playground: bool = _setting(True, "Do not serve /playground.")
    strict_fields: bool = _setting(False, "Refuse unknown fields on the OpenAI and Anthropic routes too.")
    store_responses: bool = _setting(True, "Do not keep the responses of /v1/responses.")
    response_store_size: int = _limit(128 * 2**20, "Memory for stored responses.", size=True)
    response_store_ttl: float = _setting(3600.0, "Seconds that a response is kept.", minimum=0.1)
    grace_period: float = _setting(25.0, "Seconds that running requests get after SIGTERM.", minimum=0)
    step_timeout: float = _setting(300.0, "Seconds after which a step counts as hung, and liveness fails.", minimum=0.1)
    request_timeout: float = _setting(3600.0, "Seconds that a request may take.", minimum=0.1)
    client_timeout: float = _setting(60.0, "Seconds that a client may stall while it sends or reads.", minimum=0.1)
    constraint_timeout: float = _setting(10.0, "Seconds that a constraint may take to compile.", minimum=0.001)
    max_queue: int = _setting(1024, "Most sequences that wait beyond those running. Past it, 429.", minimum=0)
    max_connections: int = _limit(4096, "Most connections, or gRPC calls, that are served at once. Past it, 503.")
    max_body_size: int = _limit(8 * 2**20, "Largest request body.", size=True)
    max_json_depth: int = _limit(128, "Deepest nesting in a request body.", maximum=256)
    max_json_values: int = _limit(1_000_000, "Most values in a request body. An object counts as ten.")
    max_choices: int = _limit(256, "Most prompts times n in one request.")
    max_inputs: int = _limit(2048, "Most texts to embed, rerank or classify in one request.")
    max_stop_sequences: int = _limit(64, "Most stop strings.")
    max_stop_length: int = _limit(1024, "Most characters in a stop string.")
    max_top_logprobs: int = _limit(20, "Most alternatives for a token.")
    max_logit_bias: int = _limit(1024, "Most entries in logit_bias or stop_token_ids.")
    max_messages: int = _limit(4096, "Most messages in a chat.")
    max_tools: int = _limit(256, "Most tools in a chat.")
    max_image_bytes: int = _limit(32 * 2**20, "Most bytes in the files of a request's images, together.", size=True)
    max_image_pixels: int = _limit(2**26, "Most pixels in an image.", maximum=80_000_000)
    max_schema_size: int = _limit(2**20, "Largest schema, regex or grammar.", size=True)
    max_reply_tokens: int = _limit(2_000_000, "Most tokens and alternatives in an unstreamed reply or scored prompts.")
    max_unread_tokens: int = _limit(4096, "Tokens that a choice may run ahead of a client that does not read.")

    def engine(self) -> EngineConfig:
        return EngineConfig(**{setting.name: getattr(self, setting.name) for setting in fields(EngineConfig)})


def _checked(value: Any, rules: Mapping[str, Any]) -> Any:
    if value is None:
        return rules["default"]
    if rules.get("size"):
        value = parse_size(value)
    if isinstance(rules["default"], tuple):
        return (value,) if isinstance(value, str) else tuple(value)
    if isinstance(rules["default"], str):
        value = str(value)
    if "choices" in rules and value not in rules["choices"]:
        raise ValueError(f"must be one of {', '.join(rules['choices'])}, got {value!r}")
    if "minimum" in rules and not value >= rules["minimum"]:
        raise ValueError(f"must be at least {rules['minimum']}, got {value}")
    if "maximum" in rules and value > rules["maximum"]:
        raise ValueError(f"must be at most {rules['maximum']}, got {value}")
    return value
