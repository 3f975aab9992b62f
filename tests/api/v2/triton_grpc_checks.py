"""Triton's gRPC client against a server. It is a script because it cannot be imported beside kserve."""

import json
import queue
import sys

import numpy as np
import pytest
import tritonclient.grpc as triton

address, expected = sys.argv[1], json.loads(sys.argv[2])
GREEDY = {"temperature": 0.0, "max_tokens": 6, "ignore_eos": True}


def inputs(**values):
    arrays = {name: np.array([value], bool if value is True else object) for name, value in values.items()}
    return [
        triton.InferInput(name, [1], triton.np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def text(result):
    return result.as_numpy("text_output")[0].decode()


client = triton.InferenceServerClient(address)
assert client.is_server_live()
assert client.is_server_ready()
assert [client.is_model_ready(*name) for name in (["tiny", "1"], ["tiny", "2"], ["other"])] == [True, False, False]
assert client.get_server_metadata().name == "kserve"
assert client.get_model_metadata("tiny", "1").inputs[0].name == "text_input"
assert [(each.name, each.state) for each in client.get_model_repository_index().models] == [("tiny", "READY")]
config = client.get_model_config("tiny", as_json=True)["config"]
assert config["model_transaction_policy"] == {"decoupled": True}
assert config["input"][0] == {"name": "text_input", "data_type": "TYPE_STRING", "dims": ["1"]}
with pytest.raises(triton.InferenceServerException, match="PERMISSION_DENIED"):
    client.unload_model("tiny")

result = client.infer("tiny", inputs(text_input="hello", return_num_output_tokens=True), parameters=GREEDY)
assert (text(result), result.as_numpy("num_output_tokens").tolist()) == (expected, [6])
with pytest.raises(triton.InferenceServerException, match=r"INVALID_ARGUMENT.*`top_p` must be from 0 to 1, got 1.5"):
    client.infer("tiny", inputs(text_input="hello"), parameters={"top_p": 1.5})

# One stream carries several requests at once, and outlives their errors.
responses = queue.Queue()
client.start_stream(lambda result, error: responses.put(error or result))
failing = {"logits_processors": [{"name": "Script", "arguments": {"ids": [300], "fail": True}}]}
endless = {"max_tokens": 1500, "ignore_eos": True, "logits_processors": ["Slow"]}
for name, model, parameters, streamed in [
    ("endless", "tiny", endless, {}),
    ("unknown", "other", GREEDY, {}),
    ("failing", "tiny", failing, {"stream": True}),
    ("streamed", "tiny", GREEDY, {"stream": True}),
    ("whole", "tiny", GREEDY, {}),
]:
    tensors = inputs(text_input="hello", sampling_parameters=json.dumps(parameters), **streamed)
    client.async_stream_infer(model, tensors, request_id=name, enable_empty_final_response=True)
received = [responses.get(timeout=120) for _ in range(1 + 2 + 6 + 1)]
errors = [str(each) for each in received if isinstance(each, Exception)]
assert len(errors) == 2
assert "there is no model 'other'" in errors[0]
for name, count in (("streamed", 6), ("whole", 1)):
    own = [each for each in received if not isinstance(each, Exception) and each.get_response().id == name]
    assert "".join(map(text, own)) == expected
    finals = [each.get_response().parameters["triton_final_response"].bool_param for each in own]
    assert finals == [False] * (count - 1) + [True]
client.stop_stream(cancel_requests=True)
