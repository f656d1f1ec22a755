import pytest
import tokenizers

from tests.daemon.structured.helpers import DELIMITER_VOCAB_SIZE, EOS_ID, TOOL_TEMPLATE
from tests.support.forced_drafting import FORCED_DRAFTING_ENV
from tests.support.models import SMOLLM_135M, edit_json, make_model
from tests.support.serving import ANY_PORT, start_daemon


@pytest.fixture(scope="package")
def delimiter_model(tmp_path_factory):
    """A random model that has each delimiter as an added token. Those of reasoning are special tokens."""
    directory = make_model(
        tmp_path_factory.mktemp("delimiters"),
        vocab_size=DELIMITER_VOCAB_SIZE,
        eos_token_id=EOS_ID,
        max_position_embeddings=1024,
    )
    tokenizer = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.add_special_tokens(["<think>", "</think>"])
    tokenizer.save(str(directory / "tokenizer.json"))
    edit_json(directory / "tokenizer_config.json", chat_template=TOOL_TEMPLATE)
    return directory


@pytest.fixture(scope="package")
def delimiter_daemon(delimiter_model):
    """A daemon with `delimiter_model` as both target and draft."""
    arguments = ["--target", delimiter_model, "--draft", delimiter_model, "--http", ANY_PORT]
    with start_daemon(*arguments, env=FORCED_DRAFTING_ENV) as daemon:
        yield daemon


@pytest.fixture(scope="package")
def smollm_daemon(tmp_path_factory):
    """A daemon with a real model, whose tokenizer encodes the delimiters as ordinary text."""
    template_path = tmp_path_factory.mktemp("smollm") / "chat_template.jinja"
    template_path.write_text(TOOL_TEMPLATE)
    arguments = ["--target", SMOLLM_135M, "--chat-template", template_path, "--http", ANY_PORT]
    arguments += ["--draft", "lookup", "--max-draft-tokens", 2]
    with start_daemon(*arguments, env=FORCED_DRAFTING_ENV) as daemon:
        yield daemon
