"""A step's spans, laid out flat for the runner."""

from array import array

import numpy as np
from torch import Tensor

from kserve_llm.engine.scheduler import Span
from kserve_llm.models.batch import Batch
from kserve_llm.types import BLOCK_SIZE


def unscored_positions(span: Span) -> range:
    """Those whose logits give a prompt logprob that is still wanted."""
    sequence = span.sequence
    if sequence.prompt_scores is None:
        return range(0)
    return range(max(span.start, len(sequence.prompt_scores)), min(span.end, sequence.prompt_length - 1))


def build_batch(spans: list[Span], drawn: Tensor | None) -> Batch:
    """Each span's scored rows are its unscored prompt positions, then its last token and its draft."""
    tokens, starts, scored = array("i"), [0], array("i")
    width = max(len(span.sequence.blocks) for span in spans)
    tables = array("i", bytes(4 * len(spans) * width))
    for index, span in enumerate(spans):
        sequence, first = span.sequence, starts[-1]
        if sequence.unseen is not None:
            tokens.append(-1 - sequence.unseen)
        else:
            tokens += sequence.tokens[span.start : span.end]
            tokens.extend(span.draft)
        starts.append(len(tokens))
        if sequence.prompt_scores is not None:
            scored.extend(first + position - span.start for position in unscored_positions(span))
        if span.draws:
            scored.extend(range(len(tokens) - len(span.draft) - 1, len(tokens)))
        tables[index * width : index * width + len(sequence.blocks)] = sequence.blocks

    bounds = np.array(starts, np.int32)
    context_lens = np.array([span.end + len(span.draft) for span in spans], np.int32)
    owners = np.repeat(np.arange(len(spans)), np.diff(bounds))
    positions = np.arange(len(tokens), dtype=np.int32) + (context_lens - bounds[1:])[owners]
    block_tables = np.frombuffer(tables, np.int32).reshape(len(spans), width)
    return Batch(
        tokens=np.array(tokens, np.int32),
        positions=positions,
        cache_slots=block_tables[owners, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
        starts=bounds,
        context_lens=context_lens,
        block_tables=block_tables,
        long_rope=np.array([span.sequence.long_rope for span in spans]),
        sequence_ids=[span.sequence.job.id for span in spans],
        adapters=[span.sequence.job.adapter for span in spans],
        scored_rows=np.array(scored, np.int32),
        drawn=drawn,
    )
