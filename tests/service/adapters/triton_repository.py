"""Load and unload through tritonclient. A script, because its gRPC client cannot be imported beside kserve."""

import importlib
import sys

import pytest
from tritonclient.utils import InferenceServerException

protocol, address, verb, name, *refusal = sys.argv[1:]
call = getattr(importlib.import_module(f"tritonclient.{protocol}").InferenceServerClient(address), f"{verb}_model")
if refusal:
    with pytest.raises(InferenceServerException, match=refusal[0]):
        call(name)
else:
    call(name)
