"""lm-eval scores a small local task through the server as it does through transformers."""

import pytest

pytestmark = pytest.mark.slow
DOCUMENTS = [
    {"question": f"{start} is", "choices": ["a test", "the fox", "one two three", "hello"], "answer": index % 4}
    for index, start in enumerate(["this", "the world", "one and two", "say hello of the fox", "three", "stop"])
]


def test_scores_match_transformers(server, tiny_model):
    lm_eval = pytest.importorskip("lm_eval")
    import datasets
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalChatCompletion, LocalCompletionsAPI

    def evaluate(model, kind, **options):
        task = {"task": kind, "output_type": kind, "test_split": "test", "doc_to_text": "question"}
        task["custom_dataset"] = lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(DOCUMENTS))
        if kind == "multiple_choice":
            task |= {"doc_to_choice": "choices", "doc_to_target": "answer"}
        else:
            task |= {"doc_to_target": "question", "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 6}}
        results = lm_eval.simple_evaluate(model, tasks=[task], bootstrap_iters=0, **options)
        return results["results"][kind], [sample["filtered_resps"] for sample in results["samples"][kind]]

    ours = LocalCompletionsAPI(base_url=f"{server.url}/v1/completions", model="tiny", batch_size=4)
    assert ours.tokenizer_backend == "remote"
    theirs = HFLM(tiny_model, device="cpu", add_bos_token=False)
    (our_result, our_scores), (their_result, their_scores) = (
        evaluate(each, "multiple_choice") for each in (ours, theirs)
    )
    assert our_result["acc,none"] == their_result["acc,none"]
    for our_pairs, their_pairs in zip(our_scores, their_scores, strict=True):
        assert [score for score, _ in our_pairs] == pytest.approx([score for score, _ in their_pairs], abs=1e-3)
        assert [greedy for _, greedy in our_pairs] == [greedy for _, greedy in their_pairs]

    chat = LocalChatCompletion(base_url=f"{server.url}/v1/chat/completions", model="tiny")
    for model, options in [(ours, {}), (chat, {"apply_chat_template": True})]:
        assert all(text for [text] in evaluate(model, "generate_until", **options)[1])
