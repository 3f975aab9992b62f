"""The plain data that crosses between the server's process and the engine's."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from kserve_llm.parameters import Sampling

BLOCK_SIZE = 16  # tokens in a page of the KV cache
_SURE_CHUNK = 512  # tokens; a longer chunk of a prompt is read only while blocks are free
LOGPROB_FLOOR = -9999.0  # JSON has no infinity


class Task(StrEnum):
    """What a model is served for, under the names of KServe's Hugging Face runtime."""

    GENERATION = "text_generation"
    TEXT2TEXT = "text2text_generation"
    EMBEDDING = "text_embedding"
    CLASSIFICATION = "sequence_classification"  # with one label, that is reranking too

    @property
    def pools(self) -> bool:
        """Whether a text gives one vector, and no reply."""
        return self in (Task.EMBEDDING, Task.CLASSIFICATION)


TASK_NAMES = {task.value: task for task in Task}  # the values of --task, with vLLM's
TASK_NAMES |= {"generate": Task.GENERATION} | dict.fromkeys(("embed", "embedding"), Task.EMBEDDING)
TASK_NAMES |= dict.fromkeys(("classify", "score", "reward"), Task.CLASSIFICATION)
OTHER_TASKS = {  # those that are refused, and how their models' classes end
    "fill_mask": "ForMaskedLM",
    "token_classification": "ForTokenClassification",
    "question_answering": "ForQuestionAnswering",
    "multiple_choice": "ForMultipleChoice",
    "time_series_forecast": "ForPrediction",
}


class FinishReason(StrEnum):
    """Why a reply ended: its token limit, an end-of-sequence token, or a stop string or stop token."""

    LENGTH = "length"
    EOS_TOKEN = "eos_token"
    STOP_SEQUENCE = "stop_sequence"


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    """The most tokens that a reply may think for, and the tokens of the markers that open and close a thought."""

    tokens: int
    opener: tuple[int, ...]
    closer: tuple[int, ...]
    open: bool  # the prompt ends inside a thought
    repeats: bool  # a reply may hold several thoughts, and not only one at its start


@dataclass(frozen=True, slots=True)
class GrammarSpec:
    """A grammar in llguidance's form, known to compile."""

    source: str
    budget: ThinkingBudget | None = None
    tokenizer_file: str | None = None  # these two are the model's by default
    eos_token_ids: frozenset[int] | None = None


@dataclass(frozen=True, slots=True)
class ProcessorSpec:
    """A registered logits processor, and arguments that it has accepted."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


class Share(NamedTuple):
    """A request's claim on the engine. Tenants share it by weight, and a tenant's requests by priority."""

    tenant: str = ""
    weight: float = 1.0  # the tenant's, above 0
    priority: int = 0  # lower is more urgent


@dataclass(frozen=True, slots=True)
class Image:
    """An image of a prompt, known to decode. It crosses as its file, which is far smaller than its pixels."""

    file: bytes = field(repr=False)
    digest: bytes  # of its pixels, and of how far they are scaled down
    max_tokens: int
    columns: int  # tokens in a row, where positions have rows and columns; otherwise 0
    places: Sequence[int] = ()  # the indexes of its tokens in the prompt


@dataclass(frozen=True, slots=True)
class Job:
    """One sequence to generate. It is valid: tokenized, within limits, its adapter resident."""

    id: int
    prompt: list[int]
    sampling: Sampling
    choice: int = 0
    grammar: GrammarSpec | None = None
    processors: tuple[ProcessorSpec, ...] = ()
    adapter: str | None = None  # an `AdapterSpec.key`
    cache_salt: str = ""
    eos_token_ids: frozenset[int] | None = None  # an adapter's own, in place of the model's
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the reply must not hold
    share: Share = Share()
    token_types: Sequence[int] = ()  # where the prompt is a pair of texts
    unpooled: int = 0  # leading tokens that an embedding leaves out
    images: tuple[Image, ...] = ()


class ScoredToken(NamedTuple):
    """A token with the model's own logprob, and the likeliest (id, logprob) pairs at its position."""

    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


class Start(NamedTuple):
    """Comes once, with a job's first output."""

    queue_seconds: float
    cached_tokens: int
    prompt: list[ScoredToken] | None  # from the second token on, where they were asked for


class Output(NamedTuple):
    """What a step gave one job. A job's last output has `finish` or `error`."""

    id: int
    tokens: list[ScoredToken]
    finish: FinishReason | None = None
    error: str | None = None
    start: Start | None = None
    vector: bytes = b""  # float32, from a model that pools


@dataclass(slots=True)
class Stats:
    """The engine now, and its totals since it started."""

    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    running_adapters: frozenset[str] = frozenset()
    waiting_adapters: frozenset[str] = frozenset()
    steps: int = 0
    preemptions: int = 0
    prefix_queried_tokens: int = 0
    prefix_hit_tokens: int = 0
    drafted_tokens: int = 0
    accepted_draft_tokens: int = 0
    encoded_images: int = 0


class CacheGroup(NamedTuple):
    """Layers that keep a sequence's past alike, and so share a block table. All groups share one pool of blocks."""

    token_bytes: int  # of all these layers, on one rank; the same in every group
    paged: bool = True  # if not, the network keeps the state, and blocks only count its memory
    window: int | None = None  # as in `AttentionSpec`, where the blocks that it has passed are given back
    chunked: bool = False
    stride: int = 1  # its layers' caches number the pool's blocks in steps of this

    def first_block(self, blocks: int) -> int:
        """The first block that is seen by the token after so many full ones."""
        if self.window is None:
            return 0
        position = blocks * BLOCK_SIZE
        unseen = position - position % self.window if self.chunked else max(0, position + 1 - self.window)
        return unseen // BLOCK_SIZE

    def held_blocks(self, tokens: int, step_tokens: int) -> int:
        """How many blocks a sequence of this length is sure of. A window has room for a chunk ahead of it."""
        if self.window is None:
            return blocks_for(tokens)
        return min(blocks_for(tokens), blocks_for(self.window) + blocks_for(min(step_tokens, _SURE_CHUNK)) + 2)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def held_tokens(groups: tuple[CacheGroup, ...], blocks: int, length: int, step_tokens: int) -> int:
    """How many tokens the cache holds in sequences of this length, or the longest that fits if that does not."""

    def needed(tokens: int) -> int:
        return sum(group.held_blocks(tokens, step_tokens) for group in groups)

    if not any(group.window for group in groups):
        return blocks * BLOCK_SIZE
    if needed(length) <= blocks:
        return blocks * length // needed(length)
    return bisect_right(range(length), blocks, key=needed) - 1


@dataclass(frozen=True, slots=True)
class Forecast:
    """How a model would run, from its config and its files' headers."""

    architecture: str
    task: Task
    path: str  # fused, or general where a trial at start-up decides between packed and fallback
    device: str
    ranks: int
    dtype: str
    quantization: str | None
    weight_bytes: int
    max_model_len: int
    vocab_size: int = 0
    eos_token_ids: frozenset[int] = frozenset()
    cache_bytes: int = 0  # these two are known only for the fused decoder
    cache_tokens: int = 0


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """What was loaded, and how it runs."""

    folder: str  # holds the config and the tokenizer
    architecture: str
    device: str
    dtype: str
    kernels: str
    path: str  # fused, packed or fallback
    batch_invariant: bool
    threads: int
    vocab_size: int  # width of the logits
    eos_token_ids: frozenset[int]  # from config.json, generation_config.json and the tokenizer
    generation_config: Mapping[str, Any]  # only what generation_config.json sets
    weight_bytes: int
    cache_bytes: int
    cache_groups: tuple[CacheGroup, ...]
    num_blocks: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    adapter_memory: int = 0
    hidden_size: int = 0
    ranks: int = 1  # devices that it is split over
    state_rows: int = 0  # of the recurrent layers: running sequences' states, and saved ones
    quantization: str | None = None  # the checkpoint's own, or the choice of --quantize
    # LongRoPE: a sequence longer than this is computed again from its start, with the long factors.
    rope_switch: int | None = None
    task: Task = Task.GENERATION
    vector_size: int = 0  # an embedding's width, or a classifier's labels
    encoder_len: int | None = None  # of an encoder-decoder: the most tokens in a prompt, and one more than in a reply
    draft: "ModelInfo | None" = None  # of --draft_model, whose bytes are not among the above

    @property
    def cache_tokens(self) -> int:
        """What the cache holds at the longest context. Windows make that more than at a short one."""
        return held_tokens(self.cache_groups, self.num_blocks, self.max_model_len, self.max_num_batched_tokens)

    image_tokens: int = 0  # what an image is scaled down to; 0 where the model takes only text


@dataclass(frozen=True, slots=True)
class AdapterPart:
    """One peft folder, and its weight in a linear merge."""

    folder: str
    config: Mapping[str, Any]
    digest: str
    weight: float = 1.0


@dataclass(frozen=True, slots=True)
class AdapterSpec:
    """An adapter to make resident. The key names its content."""

    key: str
    parts: tuple[AdapterPart, ...]


class Submit(NamedTuple):
    """To the engine: queue one request's jobs."""

    jobs: list[Job]


class Cancel(NamedTuple):
    """To the engine: stop these jobs, and free their blocks."""

    ids: list[int]


class LoadAdapter(NamedTuple):
    """To the engine: make an adapter resident. `AdapterLoaded` answers."""

    spec: AdapterSpec


class DropAdapter(NamedTuple):
    """To the engine: free an adapter that no job uses."""

    key: str


class Step(NamedTuple):
    """From the engine, after each step and as a heartbeat."""

    outputs: list[Output]
    stats: Stats


class AdapterLoaded(NamedTuple):
    """From the engine: an adapter is resident, or why it is not."""

    key: str
    nbytes: int
    error: str | None = None


Command = Submit | Cancel | LoadAdapter | DropAdapter
Event = Step | AdapterLoaded
