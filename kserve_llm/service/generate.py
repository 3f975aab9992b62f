"""One served model: its life from loading to draining, and the way in for every request."""

import asyncio
import contextlib
import itertools
import logging
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum

from kserve_llm.config import Config
from kserve_llm.engine.process.handle import EngineProcess
from kserve_llm.errors import DeadlineExceeded, InvalidRequest, Overloaded, RequestError, Unavailable
from kserve_llm.parameters import Parameters
from kserve_llm.sampling.processors import Processors
from kserve_llm.service import validate
from kserve_llm.service.adapters.store import AdapterStore
from kserve_llm.service.choice import Choice
from kserve_llm.service.constraints.cache import Constraints
from kserve_llm.service.constraints.held import HeldGrammars
from kserve_llm.service.generation import Generation
from kserve_llm.service.images.placing import ReadImage
from kserve_llm.service.images.reader import ImageReader
from kserve_llm.service.metrics import Metrics
from kserve_llm.service.pipeline import TextPipeline
from kserve_llm.service.pooling import Pooler
from kserve_llm.service.request import AdapterRef, Request
from kserve_llm.service.tenants.accounts import Accounts
from kserve_llm.service.text.bad_words import bad_word_tokens
from kserve_llm.service.text.formats.plan import Enforcement
from kserve_llm.service.text.prompt import Encoded, Prompts, load_tokenizer
from kserve_llm.storage.model import fetch_model, is_on_its_way
from kserve_llm.system.threads import SHARED
from kserve_llm.tenant import CALLER
from kserve_llm.types import AdapterLoaded, Cancel, Event, Job, ModelInfo, Submit

logger = logging.getLogger(__name__)


class State(StrEnum):
    """Where a model is in its life, which is what the probes report."""

    LOADING = "loading"
    READY = "ready"
    DRAINING = "draining"
    FAILED = "failed"


class Service:
    """Turns requests into jobs for one engine, and hands the engine's outputs to their generations."""

    info: ModelInfo  # these are set once it has loaded
    prompts: Prompts
    pooler: Pooler  # only where the model's task pools

    def __init__(self, name: str, config: Config) -> None:
        self.name, self.config = name, config
        self.state = State.LOADING
        self._engine = EngineProcess(config.step_timeout, self._on_event, self._on_death)
        self.adapters = AdapterStore(config, self._engine.send)
        self.metrics = Metrics(name, config.max_adapters if config.serves_adapters else 0, self.adapters.residency)
        self._operator_defaults = validate.operator_defaults(config)
        self.accounts = Accounts(name)
        self._held_grammars = HeldGrammars()
        self._job_ids = itertools.count()
        self._jobs: dict[int, Generation] = {}
        self._preparing = 0  # sequences that count against the queue, but are not yet with the engine

    @property
    def ready(self) -> bool:
        return self.state is State.READY

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._preparing)

    @property
    def live(self) -> bool:
        return self.state is not State.FAILED

    @property
    def pools(self) -> bool:
        """False until it has loaded."""
        return hasattr(self, "pooler")

    async def start(self) -> None:
        """Load the model, or raise `StartupError`."""
        try:
            await self._engine.spawn()  # it imports torch while the files are fetched
            if is_on_its_way(self.config):
                logger.info("Waiting for KServe's sidecar to link %s", self.config.source)
            while is_on_its_way(self.config):
                await asyncio.sleep(0.2)
            folder = str(await SHARED.run(fetch_model, self.config))
            loading = asyncio.ensure_future(SHARED.run(load_tokenizer, folder, self.config))
            loading.add_done_callback(lambda done: done.cancelled() or done.exception())
            self.info = self.metrics.info = await self._engine.load(replace(self.config.engine(), model_id=folder))
            await SHARED.run(self._prepare_text, await loading)
            await self.adapters.start(self.info, self._pipeline)
        except BaseException:
            self.state = State.FAILED
            self._engine.kill()
            raise
        if self.state is State.LOADING:
            self.state = State.READY

    def _prepare_text(self, tokenizer: object) -> None:
        config, info = self.config, self.info
        self.prompts = Prompts(tokenizer, config, info)
        if info.task.pools:
            self.pooler = Pooler(self.prompts, config, info)
        self._operator_defaults = validate.operator_defaults(config, info.vocab_size)
        self._model_defaults = validate.model_defaults(info.generation_config)
        self._pipeline = TextPipeline(self.prompts, Constraints(config, info, tokenizer), ImageReader(config, info))
        self._processors = Processors(config.logits_processors, info.folder, config.trust_remote_code)
        if names := ", ".join(self._processors.names):
            logger.warning("Logits processors run the operator's own code inside this server: %s", names)

    async def drain(self) -> None:
        """Refuse new requests, give the accepted ones the grace period, and stop the engine."""
        if self.live:
            self.state = State.DRAINING
        deadline = time.monotonic() + self.config.grace_period
        while self.busy and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        self._fail_all(Unavailable("the server shut down before the reply was complete"))
        self._engine.kill()

    def require_ready(self) -> None:
        if not self.ready:
            reasons = {State.LOADING: "is still loading", State.DRAINING: "is shutting down"}
            raise Unavailable(f"the model {self.name} {reasons.get(self.state, 'has failed')}")

    async def pipeline(self, adapters: Sequence[AdapterRef] = ()) -> TextPipeline:
        """What tokenizes for the model, or for these adapters."""
        self.require_ready()
        return (await self.adapters.resolve(adapters)).pipeline if adapters else self._pipeline

    async def generate(self, request: Request) -> Generation:
        """Queue every choice or none. The caller must `close` the result if it stops reading."""
        arrived, tenant = time.monotonic(), CALLER.get()
        account = self.accounts.of(tenant)
        self.require_ready()
        try:
            validate.check_use(request, self.name, self.info)
            validate.check_request(request, self.config, self.info)
            count, capacity = len(request.prompts) * request.n, self.info.max_num_seqs + self.config.max_queue
            if not self.accounts.has_room(tenant, count, capacity):
                raise Overloaded(f"the queue is full: {self.config.max_queue} may wait (--max_queue); try again")
            self._preparing += count
            account.sequences += count
            try:
                async with asyncio.timeout(self.config.request_timeout):
                    with contextlib.ExitStack() as held:
                        return await self._admit(request, arrived, held)
            finally:
                self._preparing -= count
                account.sequences -= count
        except TimeoutError:
            raise self._too_late() from None
        except RequestError as error:
            error.field = request.field_names.get(error.field or "", error.field)
            raise

    async def _admit(self, request: Request, arrived: float, held: contextlib.ExitStack) -> Generation:
        """`held` lets go of the adapter and the grammars if this fails. Otherwise the generation takes them over."""
        tenant = CALLER.get()
        account, share, salt = (
            self.accounts.of(tenant),
            tenant.share(request.priority),
            tenant.salted(request.cache_salt),
        )
        resolved = await self.adapters.resolve(request.adapters) if request.adapters else None
        if resolved:  # so that a reply can name the very versions that answered
            pairs = zip(request.adapters, (adapter for adapter, _, _ in resolved.members), strict=True)
            request = replace(request, adapters=[replace(ref, name=a.name, version=a.version) for ref, a in pairs])
        pipeline = resolved.pipeline if resolved else self._pipeline
        config, vocabulary = self.config, pipeline.prompts.vocabulary
        layers = (self._operator_defaults, request.defaults, self._model_defaults, request.fallbacks)
        parameters = validate.merged(request.parameters, *layers, Parameters(seed=secrets.randbits(53)))
        marked, images = await pipeline.images.read(request.prompts, salt)
        if images:
            if resolved and any(files.changes_tower for _, files, _ in resolved.members):
                raise InvalidRequest("must hold no image: the adapter's vision weights are not applied", field="prompt")
            request = replace(request, prompts=marked)
        prompts = await pipeline.run(
            marked, lambda: self._encode(pipeline.prompts, request, parameters, images), images
        )
        samplings = [
            validate.sampling_for(parameters, request.parameters, len(prompt.ids), self.info, request.clamp_max_tokens)
            for prompt in (prompts[:1] if request.pooling else prompts)  # texts that are pooled share one
        ]
        validate.check_scoring(parameters, tokens := sum(len(prompt.ids) for prompt in prompts), config)
        account.limiter.require(tokens)
        bad_words: tuple[tuple[int, ...], ...] = ()
        if words := parameters.bad_words:
            tokenizer = pipeline.prompts.tokenizer
            bad_words = await pipeline.run(words, lambda: bad_word_tokens(words, tokenizer, self.info.vocab_size))
        enforcements: list[Enforcement] = []
        for index, prompt in enumerate(prompts):
            # Even finding a cached grammar reads its whole schema, so a batch of texts asks once.
            if index and prompt.chat is prompts[index - 1].chat:
                enforcements.append(enforcements[-1])
            else:
                enforcements.append(await pipeline.constraints.enforcement(request.constraint, prompt.plan))
        grammars = {each.grammar.source for each in enforcements if each.grammar}
        lease = await self.adapters.acquire(resolved) if resolved else None
        if lease:
            held.callback(lease.release)
        account.limiter.require(tokens)  # others may have spent them while this waited for a grammar or an adapter
        self._held_grammars.hold(tenant.name, grammars)
        held.callback(self._held_grammars.release, tenant.name, grammars)
        choices, continues = list[Choice](), self.info.encoder_len is None
        for prompt, sampling, enforcement in zip(prompts, itertools.cycle(samplings), enforcements):
            for choice in range(request.n):
                job = Job(
                    next(self._job_ids),
                    prompt.ids,
                    replace(sampling, prompt_logprobs=None) if choice else sampling,
                    choice,
                    enforcement.grammar,
                    tuple(request.processors),
                    lease.key if lease else None,
                    salt,
                    pipeline.prompts.eos_token_ids if resolved else None,
                    bad_words=bad_words,
                    token_types=prompt.token_types,
                    unpooled=prompt.unpooled,
                    images=prompt.images,
                    share=share,
                )
                choices.append(
                    Choice(len(choices), job, prompt, enforcement, request, parameters, vocabulary, continues)
                )
        generation = Generation(
            request, parameters, choices, pipeline, config, self.metrics, account, arrived, self._release
        )
        left = arrived + config.request_timeout - time.monotonic()
        deadline = asyncio.get_running_loop().call_later(left, lambda: generation.close(self._too_late()))
        held.callback(deadline.cancel)
        until_ended = held.pop_all()
        generation.ended.add_done_callback(lambda _: until_ended.close())
        account.sequences += len(choices)
        account.charge_prompt(generation.prompt_tokens)
        self._jobs |= {choice.job.id: generation for choice in choices}
        self._engine.send(Submit([choice.job for choice in choices]))
        if not self._engine.running:
            generation.close(stopped := Unavailable(f"the model {self.name} has stopped"))
            raise stopped
        return generation

    def _encode(
        self, encoder: Prompts, request: Request, parameters: Parameters, images: list[ReadImage]
    ) -> list[Encoded]:
        if request.pooling:
            return self.pooler.encode(request)
        for spec in request.processors:
            self._processors.check(spec)
        keep = validate.kept_tokens(parameters, request.parameters, self.info)
        prompts = []
        for prompt in request.prompts:
            encoded = encoder.encode(prompt, request.add_special_tokens, keep, images)
            if not encoded.ids:
                if (bos := encoder.tokenizer.bos_token_id) is None:
                    raise InvalidRequest("must not be empty: this model has no BOS token", field="prompt")
                encoded = replace(encoded, ids=[bos])
            # A tokenizer may know added tokens that the model lacks.
            prompts.append(replace(encoded, ids=encoder.checked(encoded.ids)))
        return prompts

    def _too_late(self) -> RequestError:
        return DeadlineExceeded(f"the request took more than {self.config.request_timeout:g} s (--request_timeout)")

    def _release(self, ids: list[int]) -> None:
        for job_id in ids:
            self._jobs.pop(job_id).account.sequences -= 1
        self._engine.send(Cancel(ids))

    def _on_event(self, event: Event) -> None:
        if isinstance(event, AdapterLoaded):
            return self.adapters.residency.on_loaded(event)
        self.metrics.stats, now = event.stats, time.monotonic()
        for output in event.outputs:
            if (generation := self._jobs.get(output.id)) is not None:
                try:
                    generation.deliver(output, now)
                except Exception:
                    logger.exception("A reply could not be read")
                    generation.close(RequestError("internal error; the server's log has the cause"))

    def _on_death(self, reason: str) -> None:
        logger.critical("The engine of %s %s, so liveness now fails", self.name, reason)
        self.state = State.FAILED
        self._fail_all(Unavailable(f"the engine {reason}"))

    def _fail_all(self, error: RequestError) -> None:
        self.adapters.residency.fail(error)
        for generation in set(self._jobs.values()):
            generation.close(error)
