"""Decoding output tokens to a stream of text."""

from hypothesis import given
from hypothesis import strategies as st

from tests.daemon.text.helpers import create_tokenizer, stream_tokens, write_sentencepiece_tokenizer
from tests.support.models import VOCAB_SIZE, train_tokenizer


@given(st.lists(st.integers(3, VOCAB_SIZE - 1), min_size=1), st.integers(1, 5))
def test_streamed_text_equals_complete_decoding_including_invalid_bytes(tokenizer, token_ids, step_size):
    _, result = stream_tokens(tokenizer, token_ids, step_size)
    assert result.text == train_tokenizer().decode(token_ids)


def test_multibyte_character_is_sent_once_complete(tokenizer):
    chunks, _ = stream_tokens(tokenizer, train_tokenizer().encode("🦊�한").ids)
    assert [chunk.text for chunk in chunks] == ["", "", "", "🦊", "", "", "�", "", "", "한"]


def test_only_continuation_keeps_leading_space(model_copy):
    token_ids = write_sentencepiece_tokenizer(model_copy).encode("is é is", add_special_tokens=False).ids
    tokenizer = create_tokenizer(model_copy)
    _, continuation = stream_tokens(tokenizer, token_ids, continues_text=True)
    _, message = stream_tokens(tokenizer, token_ids)
    assert (continuation.text, message.text) == (" is é is", "is é is")
