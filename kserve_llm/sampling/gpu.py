"""The sampler of a GPU. A step's settings go up in one copy, and one graph turns its states into tokens."""

import bisect
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kserve_llm.kernels.sampling import KERNEL_ROWS, MAX_DRAFT, SORTED_ROWS, SamplingKernels, max_sampled_rows
from kserve_llm.parameters import Sampling
from kserve_llm.runtime.graphs import Run, capture_graphs
from kserve_llm.runtime.runner import LocalRunner
from kserve_llm.runtime.upload import UploadBuffer, upload
from kserve_llm.sampling.adjust import customize, grammar_masks, is_custom
from kserve_llm.sampling.draw import draw, is_greedy, uniforms
from kserve_llm.sampling.rows import History, Row
from kserve_llm.sampling.sampler import Scores, accept_drafts, next_draft_tokens, score_draws

_NO_PENALTIES = (-1, 1, 0, 0)


class GpuSampler:
    """Keeps each running sequence's token counts on the device, so that a long context costs the host nothing.

    A step with a rarer setting makes the same calls outside the graph, with its own between them. So a row's result is
    the same whichever way its neighbours send it.
    """

    def __init__(self, runner: LocalRunner) -> None:
        device, vocabulary, sequences = runner.kernels.device, runner.info.vocab_size, runner.info.max_num_seqs
        self._runner, self._device, self._kernels = runner, device, SamplingKernels()
        if runner.info.kernels == "triton":
            from kserve_llm.kernels.cuda.sampling import load_sampling_kernels

            self._kernels = load_sampling_kernels(device, vocabulary)
        rows = max_sampled_rows(sequences)
        self._upload = UploadBuffer(
            device,
            states=(torch.int64, (rows,)),
            expected=(torch.int64, (rows,)),
            penalties=(torch.float32, (rows, 4)),
            drafts=(torch.int32, (rows, MAX_DRAFT + 1)),
            settings=(torch.float64, (rows, 5)),
            mask_rows=(torch.int32, (rows,)),
            masks=(torch.int32, (rows, -(-vocabulary // 32))),
        )
        self._counts = torch.zeros(sequences, vocabulary, dtype=torch.int32, device=device)
        self._logits = torch.zeros(rows, vocabulary, dtype=torch.float32, device=device)
        self._adjusted = torch.zeros_like(self._logits[:KERNEL_ROWS])
        self._scratch = torch.zeros_like(self._adjusted, dtype=torch.int32)
        self._tokens = torch.zeros(rows, dtype=torch.int64, device=device)
        self._chosen = torch.zeros(rows, 2, dtype=torch.float64, device=device)

        self._sizes = [size for size in (1, 2, 4, 8, 16, *range(32, rows, 32)) if size < rows] + [rows]
        self._graphs: dict[int, Run] = {}
        if runner.graph_states is not None:
            with torch.no_grad():
                self._graphs = capture_graphs(
                    runner.kernels, "sampling", self._sizes[::-1], self._prepare_graph, self._replays_faithfully
                )

    def sample(self, states: Tensor, rows: Sequence[Row]) -> Scores:
        for row in rows:
            if row.history is not None and not row.history.on_device:
                self._load_counts(row.history, row.slot)
        if self._fits_a_graph(states, rows):
            size = self._sizes[bisect.bisect_left(self._sizes, len(rows))]
            self._fill(rows, size)
            self._graphs[size]()
        else:
            self._fill(rows, len(rows))
            self._run(states, len(rows), rows)
        alternatives = [row.sampling.top_logprobs for row in rows]
        return Scores(self._chosen[: len(rows)], alternatives, lambda where: self._logits[where].log_softmax(-1))

    def _fits_a_graph(self, states: Tensor, rows: Sequence[Row]) -> bool:
        graph_states = self._runner.graph_states
        if not self._graphs or graph_states is None or states.data_ptr() != graph_states.data_ptr():
            return False
        if self._runner.changes_logits([row.adapter for row in rows]):
            return False
        return not any(is_custom(row) or _is_typical(row.sampling) for row in rows)

    def _load_counts(self, history: History, slot: int) -> None:
        counts = self._counts[slot].zero_().index_fill_(0, upload(history.prompt, np.int64, self._device), 1)
        if history.reply:  # after a preemption
            tokens, times = upload((list(history.reply), list(history.reply.values())), np.int32, self._device)
            counts.index_add_(0, tokens, times, alpha=2)
        history.on_device = True

    def _fill(self, rows: Sequence[Row], size: int) -> None:
        """Rows past the given ones are padding: greedy, and with nothing to count."""
        arrays, count, masks = self._upload.begin(), len(rows), grammar_masks(rows)
        arrays["states"][:size] = [row.state for row in rows] + [0] * (size - count)
        arrays["expected"][:size] = next_draft_tokens(rows) + [-1] * (size - count)
        arrays["penalties"][:size] = [*map(_penalties, rows), *[_NO_PENALTIES] * (size - count)]
        arrays["settings"][:count, :4] = [_settings(row.sampling) for row in rows]
        arrays["settings"][:count, 4] = uniforms(rows)
        arrays["settings"][count:size] = 0
        arrays["drafts"][:size] = arrays["mask_rows"][:size] = -1
        for index, row in enumerate(rows):
            if row.draft:
                arrays["drafts"][index, : len(row.draft)] = row.draft
        for place, (index, mask) in enumerate(masks.items()):
            arrays["mask_rows"][index], arrays["masks"][place] = place, mask
        self._upload.send(unused_bytes=arrays["masks"][len(masks) :].nbytes)

    def _run(self, states: Tensor, size: int, rows: Sequence[Row] = ()) -> None:
        """A graph holds this without `rows`, which only the rarer settings need."""
        kernels, masks = self._kernels, self._upload.tensors["masks"]
        given = {name: tensor[:size] for name, tensor in self._upload.tensors.items()}
        adapters = [row.adapter for row in rows] or [None] * size
        logits = self._runner.logits(states.index_select(0, given["states"]), adapters, self._logits[:size])
        for first in range(0, size, KERNEL_ROWS):
            part = slice(first, min(size, first + KERNEL_ROWS))
            adjusted, scratch = self._adjusted[: part.stop - first], self._scratch[: part.stop - first]
            tokens = self._tokens[part]
            kernels.penalize(logits[part], self._counts, given["penalties"][part], given["drafts"][part], adjusted)
            customize(adjusted, rows[part])
            kernels.mask(adjusted, masks, given["mask_rows"][part])
            kernels.draw(adjusted, given["settings"][part], scratch, tokens)
            self._draw_typical(adjusted, rows[part], tokens)
            self._chosen[part] = score_draws(tokens, logits[part].log_softmax(-1), adjusted)

        # A row's token joins its sequence's counts if every row of the sequence before it drew as drafted.
        tokens, index = self._tokens[:size], torch.arange(size, device=self._device)
        stops = accept_drafts(tokens, given["expected"], self._runner.sampled)
        slots = given["penalties"][:, 0].long()
        counted = (stops[index - (given["drafts"] >= 0).sum(1)] >= index) & (slots >= 0)
        self._counts.view(-1).index_add_(0, slots.clamp(min=0) * logits.shape[1] + tokens, counted.int(), alpha=2)

    def _draw_typical(self, logits: Tensor, rows: Sequence[Row], tokens: Tensor) -> None:
        typical = [index for index, row in enumerate(rows) if _is_typical(row.sampling)]
        for first in range(0, len(typical), SORTED_ROWS):
            members = typical[first : first + SORTED_ROWS]
            where = upload(members, np.int64, self._device)
            tokens[where] = draw(logits[where], [rows[index] for index in members])

    def _prepare_graph(self, size: int) -> Run:
        states = self._runner.graph_states
        assert states is not None
        self._fill([Row(Sampling(), 0, 0, frozenset())], size)
        return lambda: self._run(states, size)

    def _replays_faithfully(self, graphs: dict[int, Run]) -> bool:
        """On other states and settings than the capture saw, so that a graph which froze one of them is caught."""
        states, results = self._runner.graph_states, []
        assert states is not None
        states.copy_(torch.randn(states.shape, generator=torch.Generator().manual_seed(0)))
        sampling, history = Sampling(temperature=2.0, top_p=0.9, presence_penalty=2.0), History([])
        rows = [Row(sampling, choice, 0, frozenset(), history, state=len(states) - 1) for choice in range(4)]
        # A mask leaves the first row only token 0, which the second has for its draft.
        rows[0].mask, rows[1].draft = np.eye(1, self._upload.tensors["masks"].shape[1], dtype=np.int32)[0], [0]
        self._fill(rows, 4)
        written = self._chosen, self._runner.sampled, self._counts[0]
        for run in (graphs[4], lambda: self._run(states, 4)):
            for tensor in written:
                tensor.zero_()
            self._counts[0, ::2].fill_(2)
            run()
            results.append(torch.cat([tensor.flatten().double() for tensor in written]))
        return torch.allclose(results[0], results[1], atol=1e-3, rtol=0)


def _is_typical(sampling: Sampling) -> bool:
    return sampling.typical_p < 1 and not is_greedy(sampling)


def _penalties(row: Row) -> tuple[float, ...]:
    if row.history is None:
        return _NO_PENALTIES
    return row.slot, row.sampling.repetition_penalty, row.sampling.frequency_penalty, row.sampling.presence_penalty


def _settings(sampling: Sampling) -> tuple[float, ...]:
    return 0 if is_greedy(sampling) else sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
