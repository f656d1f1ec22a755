"""The pattern that generates each string `format`: the standard ones, and those of Pydantic and Zod.

A pattern may be narrower than its standard where common parsers are: no leap second, and no year 0.
"""

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_MONTH_AND_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_HOUR_AND_MINUTE})"
_DURATION_TIME = r"T(\d{1,5}H(\d{1,5}M(\d{1,5}S)?)?|\d{1,6}M(\d{1,5}S)?|\d{1,9}S)"
_DURATION_DATE = r"(\d{1,4}Y(\d{1,4}M(\d{1,5}D)?)?|\d{1,4}M(\d{1,5}D)?|\d{1,6}D)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"


def _join_ipv6_groups(min_count: int, max_count: int) -> str:
    if max_count == 0:
        return ""
    quantifier = "?" if min_count == 0 else ""
    return f"({_GROUP}(:{_GROUP}){{{max(min_count - 1, 0)},{max_count - 1}}}){quantifier}"


_COMPRESSED_IPV6 = "|".join(f"{_join_ipv6_groups(n, n)}::{_join_ipv6_groups(0, 7 - n)}" for n in range(8))
_IPV6 = f"({_join_ipv6_groups(8, 8)}|{_COMPRESSED_IPV6}|::(ffff:)?{_IPV4})"
_IPV4_INTERFACE = rf"{_IPV4}/(3[0-2]|[12]?\d)"
_IPV6_INTERFACE = rf"{_IPV6}/(12[0-8]|1[01]\d|[1-9]?\d)"


def _build_ipv4_network() -> str:
    """Return a pattern for networks in CIDR notation whose host bits are zero."""
    options = [r"0\.0\.0\.0/0"]
    for prefix_length in range(1, 33):
        full_octet_count, bit_index = divmod(prefix_length - 1, 8)
        last_octets = _OCTET if bit_index == 7 else "|".join(map(str, range(0, 256, 128 >> bit_index)))
        options.append(
            rf"({_OCTET}\.){{{full_octet_count}}}({last_octets})(\.0){{{3 - full_octet_count}}}/{prefix_length}"
        )
    return "|".join(options)


_IPV4_NETWORK = _build_ipv4_network()
_IPV6_NETWORK = "|".join([f"{_IPV6}/128", *(f"{_join_ipv6_groups(0, n)}::/{16 * n}" for n in range(8))])

_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_EMAIL = rf"[\w%+'-]+(\.[\w%+'-]+)*@({_LABEL}\.)+[a-zA-Z]{{2,63}}"
_PATH_CHARACTER = rf"([\w.~!$&'()*+,;=:@-]|%{_HEX}{_HEX})"
_USER_INFO = rf"([\w.~!$&'()*+;=:-]|%{_HEX}{_HEX})+@"
_PORT = r"(\d{1,4}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
_HOST = rf"(([\w-]+\.)*[a-zA-Z][\w-]*|{_IPV4}|\[{_IPV6}\])"
_PATH = f"(/{_PATH_CHARACTER}*)*"
_QUERY_AND_FRAGMENT = rf"(\?({_PATH_CHARACTER}|[/?])*)?(#({_PATH_CHARACTER}|[/?])*)?"
_AUTHORITY = f"//({_USER_INFO})?{_HOST}(:{_PORT})?"
_URI = f"([a-zA-Z][a-zA-Z0-9+.-]*:({_AUTHORITY}|{_PATH_CHARACTER}+)|file:///{_PATH_CHARACTER}*){_PATH}{_QUERY_AND_FRAGMENT}"
_URI_REFERENCE = rf"{_URI}|(/?[\w.~-]+{_PATH}|/)?{_QUERY_AND_FRAGMENT}"


def _build_base64(alphabet: str) -> str:
    return f"({alphabet}{{4}})*({alphabet}[AQgw]==|{alphabet}{{2}}[AEIMQUYcgkosw048]=)?"


def _build_uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P({_DURATION_DATE}({_DURATION_TIME})?|{_DURATION_TIME}|\d{{1,5}}W)",
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "name-email": rf"{_EMAIL}|\w+( \w+)* <{_EMAIL}>",
    "hostname": _HOSTNAME,
    "idn-hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    "uri": _URI,
    "iri": _URI,
    "multi-host-uri": _URI,
    "uri-reference": _URI_REFERENCE,
    "iri-reference": _URI_REFERENCE,
    "json-pointer": "(/([^~/]|~[01])*)*",
    "uuid": _build_uuid(_HEX, _HEX),
    **{f"uuid{version}": _build_uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "base64": _build_base64("[A-Za-z0-9+/]"),
    "byte": _build_base64("[A-Za-z0-9+/]"),
    "base64url": _build_base64(r"[\w-]"),
    "jwt": r"eyJ[\w-]+\.[\w-]+\.[\w-]*",
    "fraction": r"-?\d+(/[1-9]\d*|\.\d+)?",
}
FORMAT_PATTERNS = {name: f"^({pattern})$" for name, pattern in _PATTERNS.items()}

# These describe a string without giving it a regular syntax.
ANNOTATION_FORMATS = frozenset({"binary", "password", "path", "file-path", "directory-path", "regex", "unknown"})
