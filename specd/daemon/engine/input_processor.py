"""Tokenizes a request, and validates it against the model."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import msgspec

from specd.api.infill.context import LineLimits
from specd.api.request import EMPTY_PROMPT_MESSAGE, GenerateRequest, derive_choice_seed
from specd.config.request_settings import NEUTRAL_SAMPLING, RequestSettings
from specd.config.settings import ServeSettings
from specd.daemon.engine.chat_prompt import ChatPrompt, render_chat_prompt
from specd.daemon.engine.draft_prompt import encode_draft_prompt
from specd.daemon.engine.escaped_references import encode_escaped_references
from specd.daemon.engine.reasoning_budget import build_reasoning_budget
from specd.daemon.planning.plan import Plan
from specd.daemon.planning.sampling_defaults import apply_sampling_defaults
from specd.daemon.structured.constraints import compile_text_constraint
from specd.daemon.structured.grammar_builder import build_grammar
from specd.daemon.structured.grammar_check import validate_grammar
from specd.daemon.structured.output_parser import ParserConfig
from specd.daemon.structured.tool_errors import attribute_tool_schema_errors
from specd.daemon.text.formats.description import ReasoningMode
from specd.daemon.text.infill import InfillEncoder
from specd.daemon.text.tokenizer import Tokenizer
from specd.errors import CONTEXT_LENGTH_EXCEEDED, RequestError, attribute_errors
from specd.sampling.params import GrammarSpec, ReasoningBudget, SamplingParams
from specd.utils.fair_executor import FairExecutor

MAX_REFERENCE_TOKENS = 65_536  # their n-gram index takes 14 MB, and building it blocks all drafting

ValueT = TypeVar("ValueT")


@dataclass(frozen=True, slots=True)
class TokenizedRequest:
    prompt_token_ids: tuple[int, ...]
    settings: RequestSettings
    sampling_params: SamplingParams
    max_tokens: int
    seed: int | None  # as reported in the result: None for a greedy request that gave none
    stop_token_ids: tuple[int, ...] = ()  # all that end the output, including the EOS tokens. Their text is omitted.
    line_limits: LineLimits | None = None
    continues_text: bool = False  # the output continues the prompt, and does not start a new message
    reference_token_ids: tuple[tuple[int, ...], ...] = ()
    escaped_token_ids: tuple[tuple[int, ...], ...] = ()  # further references, which no statistic counts
    grammar: GrammarSpec | None = None
    parser_config: ParserConfig = field(default_factory=ParserConfig)
    draft_prompt_token_ids: tuple[int, ...] = ()  # for a draft model with another tokenizer

    def derive_choice(self, choice_index: int) -> "TokenizedRequest":
        """Return the request for one of several choices. The first keeps the seed, and the others derive theirs."""
        seed = derive_choice_seed(self.seed, choice_index)
        if seed == self.seed:
            return self
        return replace(self, seed=seed, sampling_params=msgspec.structs.replace(self.sampling_params, seed=seed or 0))


class InputProcessor:
    """Runs `tokenize_request` off the event loop, on threads that are divided fairly among clients."""

    def __init__(self) -> None:
        self._executor = FairExecutor()

    def start_tokenization(
        self, client_id: int, requests: Sequence[GenerateRequest], plan: Plan, serve_settings: ServeSettings
    ) -> "asyncio.Future[list[TokenizedRequest]]":
        """Return the future result for `requests`. Grammar validation is slow, so it has a separate queue."""

        def tokenize_requests() -> list[TokenizedRequest]:
            return [tokenize_request(request, plan, serve_settings) for request in requests]

        size = sum(map(estimate_size, requests))
        return self.start_task(client_id, size, tokenize_requests, requests[0].has_grammar)

    def start_task(
        self, client_id: int, size: int, function: Callable[[], ValueT], has_grammar: bool = False
    ) -> "asyncio.Future[ValueT]":
        """Return the future result of `function`, which processes about `size` characters."""
        return asyncio.wrap_future(self._executor.submit(client_id, size, function, has_grammar))


def tokenize_request(request: GenerateRequest, plan: Plan, serve_settings: ServeSettings) -> TokenizedRequest:
    """Return `request` tokenized, or raise a RequestError. Its settings override the defaults in `serve_settings`."""
    tokenizer = plan.tokenizer
    settings = apply_sampling_defaults(request.settings, plan.get_sampling_defaults(serve_settings))
    if plan.settings.greedy_only:
        _validate_greedy_only(request, settings)

    with attribute_errors(request.prompt_field):
        _validate_prompt_size(request, plan)
        chat_prompt = render_chat_prompt(request, plan, serve_settings) if request.messages else None
        prompt_token_ids = _encode_prompt(request, chat_prompt, plan)
    for name in ("logit_bias", "stop_token_ids"):
        with attribute_errors(name):
            tokenizer.validate_token_ids(name, getattr(settings, name) or ())
    variables = chat_prompt.variables if chat_prompt else {}
    if chat_prompt:
        settings = replace(settings, **chat_prompt.setting_overrides)

    parser_config = _build_parser_config(request, chat_prompt)
    reference_token_ids: tuple[tuple[int, ...], ...] = ()
    escaped_token_ids: tuple[tuple[int, ...], ...] = ()
    if settings.speculation and plan.draft_placement:
        with attribute_errors("reference"):
            reference_token_ids = _encode_references(settings.reference, tokenizer)
        if request.messages and (settings.json_schema is not None or parser_config.has_json_arguments):
            escaped_token_ids = encode_escaped_references(request.messages, tokenizer)

    draft_prompt_token_ids: Sequence[int] = ()
    if settings.speculation and plan.draft_tokenizer:
        draft_prompt_token_ids = encode_draft_prompt(
            request, prompt_token_ids, variables, tokenizer, plan.draft_tokenizer
        )

    seed = secrets.randbits(32) if settings.seed is None and settings.is_sampled else settings.seed
    infill_end_ids = () if settings.suffix is None else InfillEncoder.from_tokenizer(tokenizer).control_ids
    eos_token_ids = tokenizer.eos_ids + infill_end_ids
    grammar = None
    if request.has_grammar:
        grammar = _build_grammar_spec(request, parser_config, settings.stop_token_ids + infill_end_ids, plan)
    reasoning_budget = build_reasoning_budget(settings.max_reasoning_tokens, chat_prompt, tokenizer)
    max_output_tokens = plan.capacity.max_context - len(prompt_token_ids)
    return TokenizedRequest(
        prompt_token_ids=tuple(prompt_token_ids),
        settings=settings,
        sampling_params=_build_sampling_params(settings, seed, len(prompt_token_ids), eos_token_ids, reasoning_budget),
        max_tokens=max_output_tokens if settings.max_tokens is None else min(settings.max_tokens, max_output_tokens),
        seed=seed,
        stop_token_ids=settings.stop_token_ids + (() if settings.ignore_eos else eos_token_ids),
        line_limits=request.line_limits,
        continues_text=not request.messages or bool(variables.get("continue_final_message")),
        reference_token_ids=reference_token_ids,
        escaped_token_ids=escaped_token_ids,
        grammar=grammar,
        parser_config=parser_config,
        draft_prompt_token_ids=tuple(draft_prompt_token_ids),
    )


def estimate_size(request: GenerateRequest) -> int:
    """Return roughly the number of characters that `tokenize_request` has to process."""
    contents = [message["content"] or "" for message in request.messages or ()]
    settings = request.settings
    constraints = [settings.regex or "", settings.grammar or "", *(settings.choice or ())]
    texts = [*_list_raw_texts(request), *settings.reference, *constraints, *contents]
    schemas = repr((settings.json_schema, request.tools and request.tools.definitions))
    return sum(map(len, texts)) + len(request.token_ids or ()) + len(schemas)


def _validate_greedy_only(request: GenerateRequest, settings: RequestSettings) -> None:
    """Raise a RequestError if `request` needs logits, which a greedy_only deployment does not have."""
    names = settings.get_logits_setting_names()
    if request.tools:
        names = [*names, "tools"]
    if names:
        message = f"This deployment is greedy_only, so it cannot apply {' or '.join(names)}."
        raise RequestError(f"{message} Omit that from the request.", param=names[0])


def _build_sampling_params(
    settings: RequestSettings,
    seed: int | None,
    num_prompt_tokens: int,
    eos_token_ids: tuple[int, ...],
    reasoning_budget: ReasoningBudget | None,
) -> SamplingParams:
    overrides = {name: value for name, value in settings.get_overrides().items() if name in NEUTRAL_SAMPLING}
    return SamplingParams(
        **overrides,
        seed=seed or 0,
        logit_bias=tuple((settings.logit_bias or {}).items()),
        num_prompt_tokens=num_prompt_tokens,
        min_tokens=settings.min_tokens,
        stop_token_ids=settings.stop_token_ids + eos_token_ids,
        reasoning_budget=reasoning_budget,
    )


def _build_grammar_spec(
    request: GenerateRequest, config: ParserConfig, stop_token_ids: tuple[int, ...], plan: Plan
) -> GrammarSpec:
    settings = request.settings
    output_format = config.output_format
    write_grammar = partial(
        build_grammar,
        settings.json_schema,
        request.tools,
        reasoning_mode=config.reasoning_mode,
        content_atom=compile_text_constraint(settings),
    )
    with attribute_errors(request.grammar_field), attribute_tool_schema_errors(request.tools):
        # The validating process has no tokenizer, so its copy of the grammar contains no token ids.
        validate_grammar(write_grammar(replace(output_format, token_ids={})))
        source = write_grammar(output_format)
    is_optional = config.reasoning_mode is ReasoningMode.OPTIONAL
    start_token_id = output_format.reasoning_start_token_id if is_optional else None
    tokenizer = plan.tokenizer
    return GrammarSpec(
        source, plan.target.path, tokenizer.eos_ids, start_token_id, stop_token_ids, tokenizer.control_ids
    )


def _build_parser_config(request: GenerateRequest, chat_prompt: ChatPrompt | None) -> ParserConfig:
    separates_reasoning = request.settings.separate_reasoning or request.has_grammar
    if chat_prompt is None or not (separates_reasoning or chat_prompt.output_format.has_message_headers):
        return ParserConfig()
    is_constrained = request.settings.constraint_name is not None
    return ParserConfig(
        chat_prompt.output_format,
        chat_prompt.reasoning_mode,
        separates_reasoning,
        request.tools,
        is_constrained,
        has_exact_padding=is_constrained and request.settings.json_schema is None,
    )


def _encode_references(texts: Sequence[str], tokenizer: Tokenizer) -> tuple[tuple[int, ...], ...]:
    if tokenizer.exceeds_token_limit("".join(texts), MAX_REFERENCE_TOKENS):
        raise RequestError(f"The references have more than {MAX_REFERENCE_TOKENS:,} tokens, which is the limit.")
    reference_token_ids = tuple(tuple(tokenizer.encode_reference(text)) for text in texts)
    token_count = sum(map(len, reference_token_ids))
    if token_count > MAX_REFERENCE_TOKENS:
        raise RequestError(f"The references have {token_count:,} tokens, and the limit is {MAX_REFERENCE_TOKENS:,}.")
    return reference_token_ids


def _validate_prompt_size(request: GenerateRequest, plan: Plan) -> None:
    """Reject by a lower bound a prompt that is too long, before it is rendered or encoded."""
    messages = request.messages or ()
    character_count = sum(map(len, _list_raw_texts(request))) + sum(len(message["content"]) for message in messages)
    min_token_count = max(character_count // plan.tokenizer.max_token_length, len(messages))
    if min_token_count >= plan.capacity.max_context:
        raise _create_too_long_error(f"at least {min_token_count:,}", plan)


def _encode_prompt(request: GenerateRequest, chat_prompt: ChatPrompt | None, plan: Plan) -> Sequence[int]:
    tokenizer = plan.tokenizer
    max_context = plan.capacity.max_context
    text = chat_prompt.text if chat_prompt else "".join(_list_raw_texts(request))
    if tokenizer.exceeds_token_limit(text, max_context):
        raise _create_too_long_error(f"at least {max_context + 1:,}", plan)

    token_ids: Sequence[int]
    if request.settings.suffix is not None:
        encoder = InfillEncoder.from_tokenizer(tokenizer)
        token_ids = encoder.encode_prompt(request.text or "", request.settings.suffix, request.context_files)
        tokenizer.validate_token_ids("prompt", token_ids)
    else:
        encode_text = tokenizer.encode_rendered if request.messages else tokenizer.encode_raw
        token_ids = request.token_ids or encode_text(text)
    if not token_ids:
        raise RequestError(EMPTY_PROMPT_MESSAGE)
    if len(token_ids) >= max_context:
        raise _create_too_long_error(f"{len(token_ids):,}", plan)
    tokenizer.validate_token_ids("prompt", request.token_ids or ())
    return token_ids


def _list_raw_texts(request: GenerateRequest) -> list[str]:
    """Return the texts of a prompt that bypasses the chat template."""
    file_texts = [text for file in request.context_files for text in (file.filename, file.text)]
    return [*file_texts, request.text or "", request.settings.suffix or ""]


def _create_too_long_error(token_count_text: str, plan: Plan) -> RequestError:
    max_context = plan.capacity.max_context
    hint = "Shorten the prompt"
    if max_context < plan.target_memory_estimate.max_context:
        hint += ", or start specd with a larger --max-context"
    message = f"The prompt has {token_count_text} tokens, but max_context is {max_context:,}, including the output."
    return RequestError(f"{message} {hint}.", CONTEXT_LENGTH_EXCEEDED)
