"""From settings to a runner. Whatever can be refused is refused before the weights are read."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError, is_out_of_memory
from kserve_llm.kernels.reference import Kernels
from kserve_llm.kernels.sampling import sampler_bytes
from kserve_llm.kernels.select import select_kernels
from kserve_llm.kernels.weight import FORMATS, Format
from kserve_llm.models import config as model_config
from kserve_llm.models.fused.decoder import Decoder, fused_bytes, fused_cache
from kserve_llm.models.fused.families import Architecture
from kserve_llm.models.fused.reader import LayerReader
from kserve_llm.models.fused.rope import NotFused
from kserve_llm.models.fused.sizer import Sizer
from kserve_llm.models.images.tower import IMAGE_TOKENS, Tower, load_tower
from kserve_llm.models.network import Network
from kserve_llm.models.ranks import Rank
from kserve_llm.models.task import choose_task
from kserve_llm.models.weights.checkpoint import RandomWeights, Shapes
from kserve_llm.models.weights.schemes import scheme_of
from kserve_llm.models.weights.select import open_checkpoint
from kserve_llm.runtime import draft, sizing
from kserve_llm.runtime.device import check_fp8_cache, choose_device, choose_dtype
from kserve_llm.runtime.lora.adapters import Adapters
from kserve_llm.runtime.runner import LocalRunner
from kserve_llm.runtime.stepper import Stepper, probe_batch
from kserve_llm.storage.gguf import is_gguf
from kserve_llm.storage.model import fetch_model, one_line
from kserve_llm.storage.tokenizer import tokenizer_eos_ids
from kserve_llm.system.hardware import cpu_count, format_size
from kserve_llm.types import Forecast, ModelInfo, Task, held_tokens

logger = logging.getLogger(__name__)


class Loader:
    """One rank's start. Making it checks the settings; only `make_runner` needs the other ranks."""

    def __init__(
        self, config: EngineConfig, rank: Rank, progress: Callable[[str], None], is_draft: bool = False
    ) -> None:
        self.config, self.rank, self._progress = config, rank, progress
        self._in_a_pair = is_draft or bool(config.draft_model)
        self.device = choose_device(config, rank)
        if config.kv_cache_dtype == "fp8":
            check_fp8_cache(self.device)
        self._threads = max(1, (config.threads or cpu_count()) // rank.count)
        torch.set_num_threads(self._threads)
        self.folder = fetch_model(config)
        self._hf_config = model_config.read_config(self.folder, config)
        model_config.require_generator(self._hf_config)
        self._task = choose_task(self.folder, self._hf_config, config)
        if self._task.pools:
            raise StartupError(f"{config.source} is a model for {self._task}, so it cannot generate text")
        self._generation_config = model_config.read_generation_config(self.folder)
        self._eos_token_ids = model_config.eos_token_ids(self._hf_config, self._generation_config)
        self._eos_token_ids |= tokenizer_eos_ids(self.folder, config.trust_remote_code)
        self._architecture = self._choose_path()
        self._limits = sizing.choose_limits(config, self._hf_config, self.device)
        self._encoder_len = self._limits.max_model_len if self._task is Task.TEXT2TEXT else None
        if self._encoder_len:  # the prompt and the reply each have a context of their own
            from kserve_llm.models.hf.seq2seq import check_seq2seq

            check_seq2seq(self._hf_config, config)
            self._limits = self._limits._replace(max_model_len=2 * self._encoder_len)
        if is_draft and self._architecture and not open_checkpoint(self.folder, self._hf_config, config).quantization:
            self.config = config = draft.made_cheaper(config)
        self._format = FORMATS[config.quantize]
        self._open_checkpoint = functools.partial(open_checkpoint, self.folder, self._hf_config, config)
        self._checkpoint = self._open_checkpoint()
        self._stored_quantization = method = self._checkpoint.quantization
        if method and config.quantize:
            raise StartupError(f"--quantize cannot apply: the checkpoint is already quantized with {method}")
        stored = None if model_config.quantization(self._hf_config) else self._checkpoint.dtype
        self._dtype = choose_dtype(config, self._hf_config, stored, self.device, self._architecture is not None)
        self._weight_bytes = functools.cache(self._estimate)
        self._draft = self._draft_loader() if config.draft_model and rank.index == 0 else None
        self._draft_network: Network | None = None
        self._tower: Tower | None = None
        self._image_tokens = config.max_image_tokens or IMAGE_TOKENS[self.device.type]
        if rank.index == 0:  # before any rank has taken its share
            sizing.check_weights_fit(self._weight_bytes, self._format, self._spare_for_weights(), self.device)
        self._kernels = select_kernels(config.kernels, self.device, self._dtype, config.batch_invariant)

    def forecast(self) -> Forecast:
        """On a GPU the real cache is smaller, by what a step is measured to need."""
        config, rank, length = self.config, self.rank, self._encoder_len or self._limits.max_model_len
        weight_bytes, cache_bytes, cache_tokens = self._weight_bytes(self._format), 0, 0
        if self._architecture:
            reader = LayerReader(self._architecture, Shapes([]), Kernels(torch.device("meta"), self._dtype), rank)
            itemsize = 1 if config.kv_cache_dtype == "fp8" else self._dtype.itemsize
            groups, state_bytes = fused_cache(reader, 0 if self._in_a_pair else length, itemsize)
            needs = sizing.Needs(groups, groups[0].token_bytes, state_bytes)
            spare = self._spare_for_weights() - weight_bytes
            memory = sizing.divide_memory(config, self._limits, spare, needs, self.device)
            length, cache_bytes = memory.max_model_len, memory.cache_bytes(needs.token_bytes, state_bytes)
            cache_tokens = held_tokens(groups, memory.blocks, length, self._limits.max_num_batched_tokens)
        elif not (weight_bytes or self._encoder_len or self._stored_quantization):  # those two are sized by their files
            raise StartupError(f"transformers cannot build {config.source} as a language model")
        general = "fallback" if self._encoder_len else config.model_path.replace("auto", "general")
        return Forecast(
            architecture=model_config.architecture_name(self._hf_config),
            task=self._task,
            path="fused" if self._architecture else general,
            device=str(self.device),
            ranks=rank.count,
            dtype=str(self._dtype).removeprefix("torch."),
            quantization=self._quantization(),
            weight_bytes=weight_bytes * rank.count,
            max_model_len=length,
            vocab_size=self._hf_config.get_text_config().vocab_size,
            eos_token_ids=self._eos_token_ids,
            cache_bytes=cache_bytes * rank.count,
            cache_tokens=cache_tokens,
        )

    def _spare_for_weights(self) -> int:
        draft_bytes = self._draft._weight_bytes(self._draft._format) if self._draft else 0
        return sizing.spare_memory(self.config, self.device, self.rank) - draft_bytes

    def read_network(self) -> Network:
        if self._draft is not None:
            with draft.draft_errors():
                self._draft_network = self._draft.read_network()
                draft.check_drafter(self._draft_network)
        network = self._read_network()
        if self._draft is not None:
            with draft.draft_errors():
                draft.check_paged(network, "the model")
        return network

    def _read_network(self) -> Network:
        name = model_config.architecture_name(self._hf_config)
        self._progress(f"Loading {name}, about {format_size(self._weight_bytes(self._format))}, on {self.device}")
        checkpoint = self._checkpoint
        del self._checkpoint  # pickled weights stay mapped while it lives
        if self.config.random_weights:
            checkpoint = RandomWeights(self._format, self.device, self._dtype)
        with _memory_errors(self.device):
            if self._task is Task.TEXT2TEXT:
                from kserve_llm.models.hf.seq2seq import load_seq2seq

                return load_seq2seq(self.folder, self._hf_config, self.config, self._kernels, self._format)
            if self.config.max_images and self.rank.index == 0:
                self._tower = load_tower(self.folder, self._hf_config, self._architecture, checkpoint, self._kernels)
            if self._architecture is None:
                from kserve_llm.models.hf.general import load_general

                del checkpoint
                return load_general(self.folder, self._hf_config, self.config, self._kernels, self._format)
            reader = LayerReader(self._architecture, checkpoint, self._kernels, self.rank)
            # A draft model reads the model's one block table, so beside it no window gives back its blocks.
            return Decoder(reader, self._progress, 0 if self._in_a_pair else self._limits.max_model_len)

    @torch.no_grad()
    def make_runner(self, network: Network) -> LocalRunner:
        config, kernels = self.config, self._kernels
        with _memory_errors(self.device):
            adapters = Adapters(network, kernels, config, self._open_checkpoint) if config.serves_adapters else None
            memory = self.divide_memory(network, adapters)
            runner = self._runner(network, adapters, memory)
            if (tower := self._tower) is not None:
                runner.tower, weight_bytes = tower, runner.info.weight_bytes + tower.nbytes
                runner.info = replace(runner.info, image_tokens=self._image_tokens, weight_bytes=weight_bytes)
            if self._draft is not None and (small := self._draft_network) is not None:
                length = min(memory.max_model_len, self._draft._limits.max_model_len)
                length = min(length, small.rope_switch or length)
                runner.draft = self._draft._runner(small, None, sizing.Memory(memory.blocks, length, 0))
                runner.info = replace(runner.info, draft=runner.draft.info)
        return runner

    def _runner(self, network: Network, adapters: Adapters | None, memory: sizing.Memory) -> LocalRunner:
        kernels, limits, rank = self._kernels, self._limits, self.rank
        stepper = self._stepper(network, adapters, memory.blocks, memory.max_model_len, memory.state_rows)
        stepper.start_capturing(rank)
        switch = network.rope_switch
        cache_bytes = memory.cache_bytes(_token_bytes(network), network.state_bytes)
        info = ModelInfo(
            folder=str(self.folder),
            architecture=model_config.architecture_name(self._hf_config),
            task=self._task,
            encoder_len=self._encoder_len,
            device=str(self.device),
            dtype=str(self._dtype).removeprefix("torch."),
            quantization=self._quantization(),
            kernels=kernels.name,
            path=network.path,
            batch_invariant=self._is_batch_invariant(network),
            threads=self._threads * rank.count,
            vocab_size=network.vocab_size,
            hidden_size=network.hidden_size,
            eos_token_ids=frozenset(token for token in self._eos_token_ids if 0 <= token < network.vocab_size),
            generation_config=self._generation_config,
            weight_bytes=network.weight_bytes * rank.count,
            cache_bytes=cache_bytes * rank.count,
            cache_groups=network.cache_groups(),
            num_blocks=memory.blocks,
            state_rows=memory.state_rows,
            max_model_len=memory.max_model_len,
            max_num_seqs=limits.max_num_seqs,
            max_num_batched_tokens=limits.max_num_batched_tokens,
            adapter_memory=memory.adapter_memory,
            ranks=rank.count,
            rope_switch=switch if switch and switch < memory.max_model_len else None,
        )
        return LocalRunner(info, network, stepper, adapters)

    @torch.no_grad()
    def divide_memory(self, network: Network, adapters: Adapters | None) -> sizing.Memory:
        """Settle the cache's type, then its size. Every rank comes to the same."""
        if self.config.kv_cache_dtype == "fp8":
            if network.path == "fallback":
                raise StartupError("--kv_cache_dtype fp8 needs a paged cache, which the fallback path does not have")
            self._kernels.use_fp8_cache()
            if not self.rank.all_reduce_min(self._kernels.cache_dtype != self._dtype, self.device):
                self._kernels.cache_dtype = self._dtype
        token_bytes = _token_bytes(network)
        if self._draft is not None and self._draft_network is not None:
            token_bytes += _token_bytes(self._draft_network)
            if self.device.type == "cuda":  # the network keeps these buffers, so that they are measured too
                self._draft._stepper(self._draft_network, None, 1, self._draft._limits.max_model_len)
        if self.config.draft_model:  # only rank 0 knows its share
            token_bytes = -self.rank.all_reduce_min(-token_bytes, self.device)
        spare = self.rank.all_reduce_min(self._spare_after_a_step(network, adapters), self.device)
        needs = sizing.Needs(network.cache_groups(), token_bytes, network.state_bytes)
        return sizing.divide_memory(self.config, self._limits, spare, needs, self.device)

    def _draft_loader(self) -> "Loader":
        with draft.draft_errors():
            config = draft.draft_config(self.config, self.device, self._threads)
            loader = Loader(config, Rank(), self._progress, is_draft=True)
            draft.check_vocabulary(self.folder, loader.folder, self.config.trust_remote_code)
        length, sequences, tokens = self._limits
        length = min(length, loader._limits.max_model_len)
        loader._limits = sizing.Limits(length, sequences, min(tokens, draft.STEP_TOKENS))
        return loader

    def _choose_path(self) -> Architecture | None:
        """None stands for the general path."""
        config, hf_config = self.config, self._hf_config
        try:
            if config.model_path not in ("auto", "fused"):
                raise NotFused(f"--model_path is {config.model_path}")
            if (scheme := scheme_of(hf_config)) and not scheme.layout:
                raise NotFused(f"the checkpoint is quantized with {scheme.name}")
            if model_config.runs_own_code(hf_config, config):
                raise NotFused("--trust_remote_code selects the model's own code")
            architecture = Architecture(hf_config)
            has_choice = config.model_path == "auto" and self.rank.count == 1 and not is_gguf(self.folder)
            if has_choice and config.serves_adapters and (layer := architecture.unadaptable):
                raise NotFused(f"an adapter may change {layer}; if none of yours does, --model_path fused is faster")
        except NotFused as reason:
            if is_gguf(self.folder):
                raise StartupError(f"{self.folder} is GGUF, which only the fused decoder reads, but {reason}") from None
            if self._task is not Task.TEXT2TEXT:
                model_config.refuse_encoders(hf_config)
            if config.model_path == "fused" or self.rank.count > 1:
                flag = "--tensor_parallel_size" if self.rank.count > 1 else "--model_path fused"
                raise StartupError(f"{flag} needs the fused decoder, which cannot run this model: {reason}") from None
            logger.info("The model runs through transformers, not the fused decoder: %s", reason)
            return None
        self.rank.check(architecture)
        return architecture

    def _quantization(self) -> str | None:
        """How the weights are held, for the start-up summary."""
        if not (method := self._stored_quantization) or self._architecture:
            return method or self.config.quantize
        from kserve_llm.models.hf.general import stays_quantized

        return method if stays_quantized(self._hf_config, self.config) else None

    def _estimate(self, format: Format) -> int:
        """What this rank's weights will take, before they are read."""
        if self._stored_quantization:  # no other format can be chosen, so none saves memory
            format = self._format
        if self._architecture:
            return fused_bytes(Sizer(self._architecture, self._checkpoint, format, self._dtype, self.rank.count))
        from kserve_llm.models.hf.general import general_bytes, stays_quantized

        if stays_quantized(self._hf_config, self.config) or self._task is Task.TEXT2TEXT:
            return self._checkpoint.file_bytes
        return general_bytes(self._hf_config, self.config, format, self._dtype, self.device.type == "cpu")

    def _is_batch_invariant(self, network: Network) -> bool:
        if network.path != "fused":
            reason = f"the {network.path} path runs transformers' own operations, which choose their sums by the batch"
        elif self.rank.count > 2:
            reason = "with more than two ranks, the order of an all-reduce's sum depends on the batch"
        elif not self._kernels.batch_invariant:
            reason = "reference kernels are in use, which choose their sums by the batch"
        else:
            return True
        if self.config.batch_invariant and self.rank.index == 0:
            logger.warning("--batch_invariant DOES NOT HOLD: %s", reason)
        return False

    def _stepper(
        self, network: Network, adapters: Adapters | None, blocks: int, max_model_len: int, state_rows: int = 1
    ) -> Stepper:
        return Stepper(
            network,
            self._kernels,
            adapters,
            blocks=blocks,
            state_rows=state_rows,
            max_tokens=self._limits.max_num_batched_tokens,
            max_sequences=self._limits.max_num_seqs,
            max_model_len=max_model_len,
        )

    def _spare_after_a_step(self, network: Network, adapters: Adapters | None) -> int:
        """On a GPU, run the largest step on a cache of one block, and leave room for its peak and the sampler."""
        device, limits = self.device, self._limits
        self.rank.barrier(device)  # every rank's weights are in memory now
        if device.type != "cuda":
            return sizing.spare_memory(self.config, device, self.rank)
        self._progress("Measuring the memory that a step needs")
        stepper = self._stepper(network, adapters, 1, limits.max_model_len)
        length = min(limits.max_num_batched_tokens, limits.max_model_len)
        lengths = [length] * min(limits.max_num_batched_tokens // length, limits.max_num_seqs)
        batch = probe_batch(lengths, 1, len(network.cache_groups()))
        torch.cuda.reset_peak_memory_stats(device)
        network.head.apply(stepper.forward(batch)[:1], torch.float32)  # the reference kernels widen an int8 head
        for sequence_id in batch.sequence_ids:
            network.release(sequence_id)
        peak = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
        sampler = sampler_bytes(limits.max_num_seqs, network.vocab_size)
        # Smaller steps may need scratch that this one did not, and graphs keep theirs apart.
        layers = [(target.projection.linear, self._dtype) for target in network.targets.values()]
        rows = limits.max_num_batched_tokens
        scratch = max(layer.scratch_bytes(rows, dtype) for layer, dtype in [*layers, (network.head, torch.float32)])
        if self._tower is not None:  # it runs beside the steps, so the two peaks add up
            peak += self._tower.peak_bytes(min(self._image_tokens, limits.max_model_len))
        return sizing.spare_memory(self.config, device, self.rank) - peak - sampler - scratch


def _token_bytes(network: Network) -> int:
    return network.cache_groups()[0].token_bytes


@contextlib.contextmanager
def _memory_errors(device: torch.device) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise StartupError(f"{device} ran out of memory while loading: {one_line(error, 160)}") from None
