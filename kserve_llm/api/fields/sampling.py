"""The parameters that V2 and OpenAI spell alike."""

from kserve_llm.api.http.body import Float, Int, Schema


class SamplingFields(Schema):
    temperature: Float | None = None
    """0 is greedy. By default the model's own, or else 1."""
    top_p: Float | None = None
    """Draw from the likeliest tokens that together have this probability."""
    top_k: Int | None = None
    """Draw from this many of the likeliest tokens. 0 and -1 turn it off."""
    min_p: Float | None = None
    """Drop tokens with less than this share of the likeliest one's probability."""
    typical_p: Float | None = None
    """Draw from the most typical tokens that together have this probability."""
    seed: Int | None = None
    """Makes the draws repeatable."""
    stop: str | list[str] | None = None
    """Strings that end the reply. They are left out of it."""
    stop_token_ids: list[Int] | None = None
    """Tokens that end the reply."""
    include_stop_str_in_output: bool = False
    """Keep the stop string in the text."""
    ignore_eos: bool | None = None
    """Go on past end-of-sequence tokens."""
    min_tokens: Int | None = None
    """Do not end before this many tokens."""
    presence_penalty: Float | None = None
    """From -2 to 2: taken from the logit of each token that the reply already has."""
    frequency_penalty: Float | None = None
    """From -2 to 2: taken from a token's logit for each time that the reply has it."""
    repetition_penalty: Float | None = None
    """Above 1, makes the tokens of the prompt and the reply less likely."""
    logit_bias: dict[Int, Float] | None = None
    """From -100 to 100, added to the logits of these token ids."""
    add_special_tokens: bool | None = None
    """Let the tokenizer add its BOS. By default it does for text, and not for chats."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""
