"""Names, sources and refusals: the store in front of a real runner, without a server."""

import asyncio
import json
import os
import shutil
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from kserve_llm.errors import Forbidden, InvalidRequest, NotFound, StartupError
from kserve_llm.service.adapters import files as adapter_files
from kserve_llm.service.request import AdapterRef
from tests.support.adapters import CONFIG, WEIGHTS, adapter_spec, edit_config, save_adapter, save_variant
from tests.support.runner import load
from tests.support.tiny import save_tiny_model

Q = "base_model.model.model.layers.0.self_attn.q_proj"


async def key_of(store, *names):
    lease = await store.acquire(await store.resolve([AdapterRef(name) for name in names]))
    lease.release()
    return lease.key


async def test_names_and_versions(open_store, copy, root):
    store = await open_store()
    assert await store.find(AdapterRef("a")) is None
    for name in ("a", "b/9", "b/10", "b/.11", "lost+found/x/y", "café au lait"):
        copy(name)
    (root / "b" / "logs").mkdir()
    assert await store.find(AdapterRef("a")) == await store.find(AdapterRef("a/1")) == AdapterRef("a")
    assert await store.find(AdapterRef("b")) == AdapterRef("b", "10")
    assert await store.find(AdapterRef("b/9")) == await store.find(AdapterRef("b", "9")) == AdapterRef("b", "9")
    for ref in (AdapterRef("a", "2"), AdapterRef("b/1"), AdapterRef("b/.11"), AdapterRef("b", "logs")):
        with pytest.raises(NotFound, match="has no version"):
            await store.find(ref)
    with pytest.raises(InvalidRequest, match="both '9' and '10'"):
        await store.find(AdapterRef("b/9", "10"))
    await key_of(store, "b")
    assert await store.cards() == [("a", ["1"], False), ("b", ["9", "10"], True), ("café au lait", ["1"], False)]


async def test_a_burst_of_listings_walks_the_folder_once(open_store, copy, monkeypatch):
    store, walks, _ = await open_store(), [], copy()
    listing = store._sources.listing
    monkeypatch.setattr(store._sources, "listing", lambda: walks.append(1) or listing())
    assert await asyncio.gather(*(store.cards() for _ in range(20))) == [[("a", ["1"], False)]] * 20
    assert walks == [1]


async def test_no_name_reaches_outside_the_folder(open_store, copy, adapter, root):
    store, outside = await open_store(), shutil.copytree(adapter, root.parent / "outside")
    shutil.copytree(adapter, root.parent, dirs_exist_ok=True)
    copy("a/1")
    (root / "linked").symlink_to(outside)
    (root / "a" / "2").symlink_to(outside)
    (root / "loop").symlink_to(root / "loop")
    names = ["..", "../outside", "a/../../outside", "a/..", "./a", str(outside), "/", "", "linked", "a/2", "loop"]
    names += ["a\0", "\ud800", "é" * 255, "x" * 5000, "~", "..\\outside"]
    for ref in [*map(AdapterRef, names), *(AdapterRef("a", name) for name in [*names, "../../outside"])]:
        with pytest.raises(NotFound):
            await store.resolve([ref])
    for path in ("..", "../outside", str(outside), f"{root}/../outside", f"{root}-2", "linked", "a/2", "a\0"):
        with pytest.raises(Forbidden, match="--adapter_dir"):
            await store.load_as("name", path, replace_existing=False)
    assert await store.cards() == [("a", ["1"], False)]

    for file in (CONFIG, WEIGHTS):
        (copy(file) / file).unlink()
        (root / file / file).symlink_to(outside / file)
        with pytest.raises(InvalidRequest, match="leads out of --adapter_dir"):
            await key_of(store, file)


async def test_links_within_the_folder_work_as_kubernetes_makes_them(open_store, copy, root):
    copy("..2026_01_01/a")
    (root / "..data").symlink_to("..2026_01_01")
    (root / "a").symlink_to("..data/a")
    store = await open_store()
    await key_of(store, "a")
    assert await store.cards() == [("a", ["1"], True)]


@pytest.mark.parametrize("settled", [False, True])
async def test_a_key_names_content(open_store, copy, adapter, monkeypatch, settled):
    if settled:  # as if the files were old, so that their digests are remembered
        monkeypatch.setattr(adapter_files, "_COARSEST_CLOCK", -1)
    store, folder, _ = await open_store(), copy("a"), copy("twin")
    keys = [await key_of(store, "a")]
    assert await key_of(store, "twin") == keys[0]
    assert store.residency.names_of(keys) == ["a", "twin"]

    before = (folder / WEIGHTS).stat()
    while (folder / WEIGHTS).stat().st_ctime_ns == before.st_ctime_ns:
        content = bytearray((adapter / WEIGHTS).read_bytes())
        content[-2] ^= 1
        (folder / WEIGHTS).write_bytes(content)
        os.utime(folder / WEIGHTS, ns=(time.time_ns(), before.st_mtime_ns))  # as cp -p and rsync do
    keys.append(await key_of(store, "a"))
    edit_config(folder, lora_alpha=9)
    keys += [await key_of(store, "a"), await key_of(store, "a", "twin")]
    assert len(set(keys)) == 4


def test_a_file_replaced_before_the_engine_reads_it_is_not_served(tiny_model, copy, adapter):
    spec = adapter_spec(folder := copy())
    save_variant(adapter, folder, seed=1)
    with pytest.raises(InvalidRequest, match="changed while it was read"):
        load(tiny_model, enable_adapter_routes=True).prepare_adapter(spec)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
async def test_a_config_as_editors_and_other_versions_of_peft_save_it(open_store, copy, encoding):
    store, folder, _ = await open_store(), copy("edited"), copy("clean")
    options = json.loads((folder / CONFIG).read_text())
    options |= {"rank_pattern": None, "use_rslora": None, "merge_weights": False, "of_a_newer_peft": {}}
    options["target_modules"].reverse()
    del options["use_dora"], options["peft_version"]
    (folder / CONFIG).write_bytes(json.dumps(options, indent=2).replace("\n", "\r\n").encode(encoding))
    assert await key_of(store, "edited") == await key_of(store, "clean")


def option(**options):
    return lambda folder: edit_config(folder, **options)


def tensors(change):
    return lambda folder: save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


def content(file, change):
    return lambda folder: (folder / file).write_bytes(change((folder / file).read_bytes()))


def pipe(folder):
    (folder / WEIGHTS).unlink()
    os.mkfifo(folder / WEIGHTS)


FAULTS = {
    "peft_type is 'IA3'": option(peft_type="IA3"),
    "'task_type' is 'SEQ_CLS'": option(task_type="SEQ_CLS"),
    "'bias' is 'all'": option(bias="all"),
    "'lora_bias' is True": option(lora_bias=True),
    "'init_lora_weights' is 'pissa'": option(init_lora_weights="pissa"),
    "'alora_invocation_tokens'": option(alora_invocation_tokens=[5]),
    "'layer_replication'": option(layer_replication=[[0, 2]]),
    "'trainable_token_indices'": option(trainable_token_indices=[0]),
    "'target_parameters'": option(target_parameters=["mlp.experts.down_proj"]),
    "'of_a_newer_peft' is 3": option(of_a_newer_peft=3),
    "'remarks' is 'checked'.* remove it": option(remarks="checked"),
    "invalid r: 0": option(r=0),
    "invalid r: 4.0; it must be a valid integer": option(r=4.0),
    "invalid lora_alpha: '8'": option(lora_alpha="8"),
    "invalid lora_alpha: nan": option(lora_alpha=float("nan")),
    "invalid target_modules": option(target_modules=None),
    "peft refuses": option(layers_pattern="layers"),
    "invalid regular expression": option(target_modules="(q_proj"),
    "at most 256 .--max_lora_rank., got 257": option(r=257),
    r"shape \[4, 64\], but .* imply \[8, 64\]": option(r=8),
    "does not call for the tensor": option(target_modules=["q_proj"]),
    "calls for .*lora_magnitude_vector": option(use_dora=True),
    "calls for lm_head.weight": option(modules_to_save=["lm_head"]),
    "no layer 'other.": tensors(lambda old: {f"other.{name}": each for name, each in old.items()}),
    "calls for .*lora_B": tensors(lambda old: {name: each for name, each in old.items() if "lora_B" not in name}),
    "'model.norm.weight' is not supported": tensors(lambda old: old | {"model.norm.weight": torch.ones(64)}),
    "q_proj hold NaN": tensors(lambda old: old | {f"{Q}.lora_A.weight": torch.full((4, 64), torch.nan)}),
    "q_proj hold NaN, or": tensors(lambda old: old | {f"{Q}.lora_B.weight": torch.full((64, 4), -torch.inf)}),
    "not a plain float": tensors(lambda old: {name: each.to(torch.int8) for name, each in old.items()}),
    "is empty": tensors(lambda old: {name: torch.zeros(0) for name in old}),
    "holds no tensors": tensors(lambda old: {}),
    "half-copied: it has": content(WEIGHTS, lambda old: old[:-100]),
    "half-copied: it ends within its header": content(WEIGHTS, lambda old: old[:100]),
    "after 0 bytes": content(WEIGHTS, lambda old: b""),
    "header cannot be read": content(WEIGHTS, lambda old: bytes(len(old))),
    "not a safetensors file": content(WEIGHTS, lambda old: b"<!doctype html><html>"),
    "Git LFS pointer": content(WEIGHTS, lambda old: b"version https://git-lfs.github.com/spec/v1\n"),
    f"{CONFIG} is not plain JSON, or is half-copied": content(CONFIG, lambda old: old[:50]),
    "not plain JSON.* line 1 column 1": content(CONFIG, lambda old: b"// mine\n" + old),
    "save it as UTF-8": content(CONFIG, lambda old: old.replace(b"CAUSAL_LM", "café".encode("latin-1"))),
    "must hold a JSON object": content(CONFIG, lambda old: b"[]"),
    "at most 1048576 bytes": content(CONFIG, lambda old: old + b" " * 2**20),
    f"no {CONFIG}": lambda folder: (folder / CONFIG).unlink(),
    f"no {WEIGHTS}": lambda folder: (folder / WEIGHTS).unlink(),
    "only safetensors load": lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"),
    "not a plain file": pipe,
}


@pytest.mark.parametrize("cause", FAULTS)
async def test_a_fault_is_named_and_works_once_mended(open_store, copy, root, cause):
    store, folder = await open_store(), copy()
    FAULTS[cause](folder)
    with pytest.raises(InvalidRequest, match=f"^the adapter a cannot be served: .*{cause}") as refusal:
        await key_of(store, "a")
    assert str(root.parent) not in str(refusal.value)
    shutil.rmtree(folder)
    copy()
    await key_of(store, "a")
    assert await store.cards() == [("a", ["1"], True)]


@pytest.mark.parametrize(
    ("other", "options"),
    [
        ({"hidden_size": 32}, {}),
        ({"num_hidden_layers": 3}, {}),
        ({"num_hidden_layers": 1}, {"target_modules": ["q_proj"]}),
        ({"model_type": "gpt2"}, {}),
        ({"vocab_size": 600}, {"modules_to_save": ["lm_head"]}),
        ({"seed": 1}, {"target_modules": ["embed_tokens"]}),
    ],
    ids=str,
)
async def test_an_adapter_for_another_base_is_refused(open_store, root, tmp_path, other, options):
    save_adapter(save_tiny_model(tmp_path / "other", **other), root / "a", **options)
    with pytest.raises(InvalidRequest, match="for another base model"):
        await key_of(await open_store(), "a")


async def test_hub_names_of_the_base_are_compared(open_store, copy):
    edit_config(copy(), base_model_name_or_path="acme/Tiny-Base")
    with pytest.raises(InvalidRequest, match=r"another base model, 'acme/Tiny-Base'.*--model_alias"):
        await key_of(await open_store(model_id="acme/tiny-chat"), "a")
    assert await key_of(await open_store(model_id="mirror/tiny-base"), "a")
    assert await key_of(await open_store(model_id="acme/tiny-chat", model_alias=["acme/Tiny-Base"]), "a")
    assert await key_of(await open_store(model_id="acme/tiny-chat", adapter_base=["acme/Tiny-Base"]), "a")


@pytest.mark.parametrize(
    ("trained_on", "same", "other"),
    [
        ("unsloth/Qwen3-4B-unsloth-bnb-4bit", "Qwen/Qwen3-4B", "Qwen/Qwen3-4B-Base"),
        ("unsloth/llama-3-8b-Instruct-bnb-4bit", "meta-llama/Meta-Llama-3-8B-Instruct", "meta-llama/Meta-Llama-3-8B"),
        ("unsloth/llama-2-7b-bnb-4bit", "meta-llama/Llama-2-7b-hf", "meta-llama/Llama-2-7b-chat-hf"),
        ("Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4", "Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2-7B-Instruct"),
        ("Qwen/Qwen3-8B", "bartowski/Qwen_Qwen3-8B-GGUF", "bartowski/Qwen_Qwen3-4B-GGUF"),
        ("Qwen/Qwen3-8B", "models/any.gguf", "acme/Qwen3-4B-Q4_K_M-GGUF"),
        ("Qwen/Qwen3-8B", "acme/Qwen3-8B-Q4_K_M-GGUF", "acme/Qwen3-8B-Base-GGUF"),
    ],
)
async def test_an_adapter_as_unsloth_saves_it(open_store, copy, trained_on, same, other):
    notes = {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True, "auto_mapping": {"unsloth_fixed": True}}
    edit_config(copy(), base_model_name_or_path=trained_on, loftq_config={}, revision="unsloth", **notes)
    copy("plain")
    store = await open_store(model_id=same)
    assert await key_of(store, "a") == await key_of(store, "plain")
    with pytest.raises(InvalidRequest, match=r"another base model.*--adapter_base"):
        await key_of(await open_store(model_id=other), "a")


@pytest.mark.parametrize(("options", "cause"), [({"r": 2}, "equal ranks"), ({"use_dora": True}, "cannot be merged")])
async def test_what_peft_cannot_merge_is_refused(open_store, tiny_model, copy, root, options, cause):
    copy("a")
    save_adapter(tiny_model, root / "b", **options)
    with pytest.raises(InvalidRequest, match=rf"the adapter a \+ b .*{cause}"):
        await key_of(await open_store(), "a", "b")


async def test_an_adapter_larger_than_the_memory_is_refused(open_store, copy):
    size = sum(tensor.nbytes for tensor in load_file(copy() / WEIGHTS).values())
    assert await key_of(await open_store(adapter_memory=size), "a")
    with pytest.raises(InvalidRequest, match=f"needs {size} bytes.*--adapter_memory"):
        await key_of(await open_store(adapter_memory=size - 1), "a")


async def test_preloads(open_store, adapter, root):
    store = await open_store(adapter_dir=None, lora_modules=[f"team/a={adapter}"])
    assert await store.cards() == [("team/a", ["1"], True)]
    await store.unload("team/a")
    assert await store.find(AdapterRef("team/a")) is None
    await store.load("team/a")
    assert await store.find(AdapterRef("team/a/1")) == AdapterRef("team/a")
    for modules in (["a"], [f"a={root}"], [f"a={adapter}", f"a={adapter}"], [f"={adapter}"]):
        with pytest.raises(StartupError, match="--lora_modules"):
            await open_store(lora_modules=modules)
    with pytest.raises(StartupError, match="--adapter_dir"):
        await open_store(adapter_dir=str(root / "absent"))
