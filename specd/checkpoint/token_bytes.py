"""Decodes a token to its bytes. A token may be part of a character, which the tokenizers library cannot return."""

import json
import re

import tokenizers

# Byte-level vocabularies write printable Latin-1 as itself, and the other bytes, in order, as U+0100 onwards.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
_BYTE_BY_CHARACTER = {
    **{chr(byte): byte for byte in _PRINTABLE_BYTES},
    **{chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE_BYTES)},
}


class TokenBytesDecoder:
    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = tokenizer.decoder
        state = json.loads(self._decoder.__getstate__()) if self._decoder else {}
        self._decoder_types = {decoder.get("type") for decoder in state.get("decoders", [state])}

    def decode_vocabulary(self) -> list[bytes]:
        """Return the bytes of each token within a text, by id. They are empty for an id without a token."""
        tokens = {token_id: token for token, token_id in self._tokenizer.get_vocab().items()}
        return [self._decode_text(tokens.get(token_id, ""), False) for token_id in range(max(tokens) + 1)]

    def decode_token(self, token_id: int, starts_text: bool) -> bytes:
        """Return the bytes of `token_id`. If it `starts_text`, some decoders drop its leading space."""
        return self._decode_text(self._tokenizer.id_to_token(token_id), starts_text)

    def _decode_text(self, token: str, starts_text: bool) -> bytes:
        if "ByteLevel" in self._decoder_types:
            try:
                return bytes(map(_BYTE_BY_CHARACTER.__getitem__, token))
            except KeyError:  # an added token
                return token.encode()
        if "ByteFallback" in self._decoder_types and (match := re.fullmatch("<0x([0-9A-Fa-f]{2})>", token)):
            return bytes.fromhex(match[1])
        placeholders = [] if starts_text else ["a"]  # one character, which keeps the token from starting the text
        tokens = [*placeholders, token]
        text: str = self._decoder.decode(tokens) if self._decoder else " ".join(tokens)
        return text[len(placeholders) :].encode()
