"""Stream a reply with Triton's gRPC client. Usage: triton_grpc.py [HOST:PORT] [MODEL]

Needs `pip install 'tritonclient[grpc]'`.
"""

import json
import queue
import sys

import numpy as np
import tritonclient.grpc as triton

address = sys.argv[1] if len(sys.argv) > 1 else "localhost:8081"
model = sys.argv[2] if len(sys.argv) > 2 else "SmolLM2-360M-Instruct"


def tensor(name, datatype, value):
    array = np.array([value], dtype=triton.triton_to_np_dtype(datatype))
    return triton.InferInput(name, [1], datatype).set_data_from_numpy(array)


inputs = [
    tensor("text_input", "BYTES", "The capital of France is"),
    tensor("stream", "BOOL", True),
    tensor("sampling_parameters", "BYTES", json.dumps({"max_tokens": 8, "temperature": 0})),
]
responses = queue.Queue()
with triton.InferenceServerClient(address) as client:
    client.start_stream(lambda result, error: responses.put((result, error)))
    client.async_stream_infer(model, inputs)
    while True:
        result, error = responses.get()
        if error:
            raise error
        print(result.as_numpy("text_output")[0].decode(), end="", flush=True)
        if result.get_response().parameters["triton_final_response"].bool_param:
            break
print()
