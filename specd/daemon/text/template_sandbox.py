"""The Jinja environment of chat templates. It has the features and the restrictions that transformers gives them."""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox
from jinja2.exceptions import SecurityError
from jinja2.utils import Namespace


def compile_template(source: str) -> jinja2.Template:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception,
        strftime_now=_format_current_time,
        dict=_DictFactory(),
        namespace=_PublicNamespace,
    )
    return environment.from_string(source)


class _DictFactory:
    """Replaces the `dict` class, whose unbound methods, such as `dict.update`, bypass the sandbox's checks."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, *args: Any) -> dict[Any, Any]:
        return dict.fromkeys(*args)


class _PublicNamespace(Namespace):
    """Rejects attribute names with a leading underscore. Python and Jinja look up hooks such as `__html__`."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: Any, value: Any) -> None:
        if isinstance(name, str) and name.startswith("_"):
            raise SecurityError(f"the namespace attribute {name!r} is unsafe, as it starts with an underscore")
        super().__setitem__(name, value)


class _GenerationTag(ext.Extension):
    """`{% generation %}` delimits the assistant's tokens for training. Here it only renders what it encloses."""

    tags = {"generation"}  # noqa: RUF012  (declared by Jinja)

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Serialize `value`. Unlike Jinja's built-in filter, do not escape HTML and non-ASCII characters by default."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _format_current_time(format: str) -> str:
    return datetime.now().strftime(format)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
