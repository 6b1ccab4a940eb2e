import pytest
from hypothesis import given
from hypothesis import strategies as st

from serving.cpu.choice import Choice
from serving.cpu.sampling import Sampler
from serving.cpu.text import TextUntil


@pytest.fixture
def steps_of(tokenizer):
    """The steps of a choice whose model writes the given text."""

    def steps(text, **options):
        codec = tokenizer.backend_tokenizer
        written = codec.encode(text).ids
        choice = Choice(0, codec.encode("Prompt").ids, len(written), Sampler(), codec, **options)
        taken = []
        while not (taken and taken[-1].finish_reason):
            taken.append(choice.advance(written[len(taken)]))
        return taken

    return steps


def test_a_character_of_several_tokens_arrives_whole(steps_of):
    texts = [step.text for step in steps_of(" 龘🦩é")]
    assert "" in texts
    assert "".join(texts) == " 龘🦩é"


def test_a_prompt_that_ends_inside_a_character_is_not_repeated(tokenizer):
    codec = tokenizer.backend_tokenizer
    choice = Choice(0, codec.encode("Prompt 🦩").ids[:-1], 1, Sampler(), codec)
    assert choice.advance(codec.token_to_id("word")).text == "word"


@pytest.mark.parametrize(
    ("written", "options", "text", "reason"),
    [
        ("one two three", {"stop": ("o th",)}, "one tw", "stop"),
        ("one two three", {"stop": ("three four",)}, "one two three", "length"),
        ("one two<|im_end|> three", {"stop": ("two!",), "stop_token_ids": {2}}, "one two", "stop"),
        ("one<|im_end|> two", {}, "one two", "length"),
        ("one<|im_end|> two", {"skip_special_tokens": False}, "one<|im_end|> two", "length"),
    ],
)
def test_where_a_choice_ends(steps_of, written, options, text, reason):
    steps = steps_of(written, **options)
    assert ("".join(step.text for step in steps), steps[-1].finish_reason) == (text, reason)


@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_a_marker_is_found_however_the_text_is_split(pieces, marker):
    reader, whole = TextUntil([marker]), "".join(pieces)
    passed = "".join(map(reader.feed, pieces))
    assert passed + reader.held == whole
    assert (reader.found == marker) == (marker in whole)
    assert passed == whole.partition(marker)[0] if reader.found else marker.startswith(reader.held)
