"""A draft model with another tokenizer, against a real target."""

import pytest
import tokenizers
from msgspec.structs import replace
from tokenizers import decoders, pre_tokenizers

from specd.backends.protocol import Vocabulary
from specd.checkpoint.resolver import resolve_checkpoint
from specd.checkpoint.tokenizer import load_tokenizer
from specd.draft_proc.proposers.base import ProposerContext
from specd.draft_proc.translation.byte_tokenizer import ByteTokenizer
from specd.draft_proc.translation.vocabulary_map import VocabularyMap
from specd.ipc.messages import ProposerConfig
from tests.draft_proc.helpers import propose_chain
from tests.support.draft_link import SLOW_TARGET_BUDGET, connect_draft_client, make_draft_handler
from tests.support.forced_drafting import create_forced_drafting_env
from tests.support.models import SMOLLM_135M, edit_tensors
from tests.support.other_tokenizers import load_directory_map, write_shuffled_model
from tests.support.scheduling import PROMPT_TOKEN_IDS, SAMPLING_PARAMS, get_token_ids, make_request, run_requests
from tests.support.serving import start_daemon

SCHEMA = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 12, "maxItems": 12}


@pytest.fixture(scope="module")
def shuffled_model(tiny_model, tmp_path_factory):
    return write_shuffled_model(tiny_model, tmp_path_factory.mktemp("shuffled") / "model")


def count_accepted_tokens(outputs):
    return sum(output.num_accepted_tokens for output in outputs)


@pytest.mark.parametrize(("supports_trees", "ahead_step_count"), [(True, 0), (True, 3), (False, 0)])
def test_same_model_with_other_token_ids_is_accepted(
    tiny_model, shuffled_model, backend_factory, supports_trees, ahead_step_count
):
    """A sampled token is predicted only with the target's noise, and a penalized one only with its counts."""
    directory, new_ids = shuffled_model
    target = backend_factory(tiny_model, slot_count=3)
    draft_prompt = tuple(new_ids[token_id] for token_id in PROMPT_TOKEN_IDS)
    requests = [
        make_request(replace(params, num_prompt_tokens=20), sequence_id=index, draft_prompt_token_ids=draft_prompt)
        for index, params in enumerate(SAMPLING_PARAMS)
    ]
    draft = backend_factory(directory, slot_count=3)
    handler = make_draft_handler(draft, ahead_step_count, vocabulary_map=load_directory_map(tiny_model, directory))
    with connect_draft_client(handler, SLOW_TARGET_BUDGET, supports_trees) as propose:
        outputs_by_request = run_requests(target, *requests, propose=propose)
    for request, outputs in zip(requests, outputs_by_request, strict=True):
        assert get_token_ids(outputs) == get_token_ids(*run_requests(target, request))
        assert count_accepted_tokens(outputs) > 0.6 * request.max_tokens


def test_draft_model_with_non_finite_logits_preserves_output(tiny_model, tmp_path, backend_factory):
    directory, _ = write_shuffled_model(tiny_model, tmp_path / "model")
    edit_tensors(directory, lambda tensors: tensors["model.norm.weight"].fill_(float("nan")))
    target = backend_factory(tiny_model)
    request = make_request(replace(SAMPLING_PARAMS[1], num_prompt_tokens=20), draft_prompt_token_ids=(5,))
    handler = make_draft_handler(backend_factory(directory), vocabulary_map=load_directory_map(tiny_model, directory))
    with connect_draft_client(handler, SLOW_TARGET_BUDGET) as propose:
        (outputs,) = run_requests(target, request, propose=propose)
    assert get_token_ids(outputs) == get_token_ids(*run_requests(target, request))


def test_daemon_translates_chats_raw_prompts_and_grammars(tiny_model, shuffled_model):
    env = create_forced_drafting_env(await_grammar=True)
    with start_daemon("--target", tiny_model, "--draft", shuffled_model[0], env=env) as daemon:
        for options in ({}, {"raw": True}, {"temperature": 0.9, "seed": 3}, {"json_schema": SCHEMA}):
            expected = daemon.client.generate("北京 😀   2024", max_tokens=50, speculation=False, **options)
            result = daemon.client.generate("北京 😀   2024", max_tokens=50, **options)
            assert result.token_ids == expected.token_ids
            assert result.stats.accepted > len(result.token_ids) / 2


def train_grouping_tokenizer(corpus):
    """Return a tokenizer that, like Llama 3's and unlike SmolLM2's, groups digits, and punctuation with newlines."""
    pattern = tokenizers.Regex(r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s+(?!\S)|\s+")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = [pre_tokenizers.Split(pattern, "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    return ByteTokenizer(tokenizer)


def test_real_draft_model_proposes_tokens_that_it_splits_differently(backend_factory):
    cases = [  # the prompt, the output so far, and the expected tokens
        ("for year in range(5):\n    print(year)\n\nfor month in", " range(12", ["):\n", "   ", " print"]),
        ("The years 1991, 1992, 1993,", " 1994,", [" ", "199", "5"]),
        ("北京 😀 北京 😀 北京 😀 北京", " 😀", [" 北京"]),
    ]
    source = resolve_checkpoint(SMOLLM_135M)
    source.download()
    backend = backend_factory(source.checkpoint.path, weights="int8", vocabulary=Vocabulary(49152))
    target = train_grouping_tokenizer([prompt + output for prompt, output, _ in cases])
    draft = ByteTokenizer(load_tokenizer(source.checkpoint))
    vocabulary_map = VocabularyMap(target, draft)
    context = ProposerContext(ProposerConfig(), backend, 0.001, clock=lambda: 0.0, vocabulary_map=vocabulary_map)

    def encode_text(tokenizer, text):
        return tuple(tokenizer.token_ids[data] for data in tokenizer.split_bytes(text.encode()))

    for prompt, output, expected in cases:
        # The target's prompt is only a placeholder, so that lookup finds nothing in it.
        fields = {"draft_prompt_token_ids": encode_text(draft, prompt)}
        proposal = propose_chain([0], encode_text(target, output), 8, context, **fields)
        tokens = [target.token_bytes[token_id] for token_id in proposal.draft_token_ids]
        assert tokens[: len(expected)] == [text.encode() for text in expected]
