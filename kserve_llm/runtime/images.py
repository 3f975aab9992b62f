"""Put a step's images where the decoder reads them."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kserve_llm.models.batch import Batch
from kserve_llm.models.network import Inputs, Network
from kserve_llm.runtime.upload import to_device, upload


def embed_images(network: Network, batch: Batch, hidden: Tensor, inputs: Inputs) -> Inputs:
    """Overwrite the embeddings of the images' tokens, and return the inputs to run the network with."""
    device, parts = hidden.device, batch.images
    rows = upload(np.concatenate([first + part.rows for first, part in parts.items()]), np.int64, device)
    features = to_device(torch.cat([part.features for part in parts.values()]), device).to(hidden.dtype)
    embeddings, *deepstack = features.unbind(1)
    hidden.index_copy_(0, rows, embeddings)
    for first, part in parts.items():
        if part.positions is not None:
            network.set_positions(first, upload(part.positions, np.int64, device))
    return replace(inputs, image_rows=rows, deepstack=tuple(deepstack))
