"""Deciding which values are secrets, from the names of their variables and options."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

SHORTEST = 8  # Shorter values are mostly switches, such as "true".
_SHORTEST_PASSWORD = 6

# The next patterns are matched against the result of `_words_of`, such as "HF TOKEN".
_SAYS_SECRET = re.compile(
    r"(TOKEN|(SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL)S?)\b"
    r"|(API|ACCESS|PRIVATE|SECRET|SIGNING|ENCRYPTION) ?KEYS?\b"
    r"|\b(PASS|PAT|CREDS|BEARER|JWT)$| (PWD|PW)$"
)
_MAY_SAY_SECRET = re.compile(r"TOKENS\b|\bKEYS?\b|\b(PASS|PAT)\b|\bAUTH(ORIZATION)?$")
# A name such as SSH_KEY_PATH says where a secret is, and its value is not the secret itself.
_ONLY_POINTS_AT_SECRET = re.compile(
    r" (PATH|FILE|DIR|NAME|URL)$|(?<!ACCESS KEY)(?<!SECRET) IDS?$|^BUILDKITE (STEP|GROUP) KEY$"
)
# DBPASS and GITHUBPAT are two words written as one. The look-ahead lists ordinary words that only
# happen to end in the same letters.
_JOINED_WORDS = re.compile(
    r"\b(?!(?:(?:BY|COM|ENCOM|SUR|TRES|OVER|UNDER|LOW|HIGH|BAND|MULTI|SUB|ONE|TWO|SINGLE|FIRST"
    r"|FORWARD|BACKWARD|RENDER)PASS|[A-Z]*COMPAT|OLDPWD|(?:MON|DON|TUR|HOT)KEY)\b)"
    r"([A-Z]{2,})(PASS|PAT|PWD|KEY)\b"
)
_NAME_OF_A_VARIABLE = re.compile(r"[A-Z][A-Z0-9]*(_[A-Z0-9]+)*")
_WORD_OF_A_NAME = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

_WORD = r"(?:[A-Z]?[a-z]{1,14}|[A-Z]{1,14})"
_WORD_OR_NUMBER = re.compile(rf"{_WORD}|\d{{1,12}}(?:\.\d+)?")
_PHRASE = re.compile(rf"{_WORD}(?:[-_. ](?:{_WORD}|v?\d{{1,2}})){{0,8}}")

URL_LOGIN = re.compile(
    r"://(?P<login>[^/\s:@]{0,200}:(?P<password>[^/\s]{1,500})"
    r"|(?:(?<=http://)|(?<=https://))[^/\s:@?#'\"]{1,500})@"
)
_URL_USER = re.compile(r"://([^/\s:@?#]{1,500})@")
_URL_PARAMETER = re.compile(r"[?&;](\w{1,100})=([^\s&;]+)")
_URL_AFTER_HOST = re.compile(r"""://[^/\s]{1,500}/([^\s"']+)""")
_URL_OF_WEBHOOK = re.compile(r"://hooks\.|/webhooks?/")
# This matches a setting within an argument, as in `-o key=value`, an HTTP header or JSON. The value
# is in a look-ahead, so that a further setting inside it is found too.
_SETTING = re.compile(
    r"""(?<![\w.-])([\w.-]+)(?:=|["']: ?|: )["']?(?:Bearer |Basic )?(?=([^\s"'&;,]{1,4096}))"""
)
_LINE_OF_ENV_FILE = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?([\w.]+)[ \t]*=[ \t]*(?:"((?:[^"\\]|\\[\s\S])*)"|'([^']*)'|(.*))""",
    re.MULTILINE,
)
# A value such as $HF_TOKEN is no secret. A shell or a CI service replaces it with the real one.
_REFERENCE = re.compile(r"^`|\$[{(]|(?:^|:)\$+[A-Za-z_]+\d?$")

NamedSecrets = Iterator[tuple[str, str]]  # Each pair is the name of a secret and its value.


def is_secret(name: str, value: str) -> bool:
    """Return whether a variable or option with this name and value is a secret.

    A clear name such as PASSWORD is enough, even if the value is an ordinary word. With a vague
    name such as CACHE_KEY, a value that is one word or a number is not a secret.
    """
    if len(value) < _SHORTEST_PASSWORD:
        return False
    words = _words_of(name)
    if words.endswith("TOKEN ID"):  # VAULT_TOKEN_ID is a secret, but EOS_TOKEN_ID is a number.
        return _looks_random(value)
    if _ONLY_POINTS_AT_SECRET.search(words):
        return False
    if words.endswith((" ENV", " VAR", " VARIABLE")) and _NAME_OF_A_VARIABLE.fullmatch(value):
        return False  # The value only names a variable, as docker-login's password-env does.
    is_ordinary = bool(_WORD_OR_NUMBER.fullmatch(value))
    if _SAYS_SECRET.search(words):
        return len(value) >= SHORTEST or not is_ordinary
    return bool(_MAY_SAY_SECRET.search(words)) and len(value) >= SHORTEST and not is_ordinary


def is_phrase(value: str) -> bool:
    """Return whether the value is made of plain words, as "test_token" is."""
    return bool(_PHRASE.fullmatch(value))


def in_variable(name: str, value: str) -> NamedSecrets:
    """Yield the secrets in a variable: its whole value, or parts of it."""
    if is_secret(name, value):
        yield name, value
        if name.upper().endswith("S"):  # A plural such as HF_TOKENS may be a list of secrets.
            yield from ((name, item) for item in re.split(r"[,;\s]", value) if _is_token(item))
    if name.endswith(("OPTS", "_ARGS", "_FLAGS")):
        yield from in_script(value)
    yield from _in_url(name, value)


def in_arguments(words: Sequence[str]) -> NamedSecrets:
    """Yield the secrets in the words of a command line."""
    for name, value in _in_words(words):
        if not _REFERENCE.search(value):
            yield name, value


def _in_words(words: Sequence[str]) -> NamedSecrets:
    for before, word in zip(["", *words], words, strict=False):
        if ".py::" in word:  # The parameters in a test's id may only look like settings.
            continue
        settings = _SETTING.findall(word)
        name, equals, value = word.partition("=")
        if equals and re.fullmatch(r"[\w.-]+", name):
            settings.append((name, value))
        if re.fullmatch(r"--[\w.-]+", before) and not word.startswith("-"):
            settings.append((before, word))
        for name, value in settings:
            if _is_secret_setting(name, value):
                yield from in_variable(name, value)
            else:
                yield from _in_webhook_url(name, value)
        yield from _in_url("an argument", word)
        if len(inner := word.split()) > 1:  # A word may be a script, as after `bash -c`.
            yield from _in_words(inner)


def in_script(script: str) -> NamedSecrets:
    """Yield the secrets that are written out in a shell script."""
    lexer = shlex.shlex(script.replace("\\\n", " "), posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        words = list(lexer)
    except ValueError:  # A quote is never closed, as with an apostrophe in a comment.
        words = script.split()
    return in_arguments(words)


def variables_of_env_file(text: str) -> Iterator[tuple[str, str]]:
    """Yield the name and value of each variable that the text of a .env file sets."""
    for name, in_double_quotes, in_single_quotes, bare in _LINE_OF_ENV_FILE.findall(text):
        unescaped = re.sub(r'\\(["\\$])', r"\1", in_double_quotes.replace("\\n", "\n"))
        value = unescaped or in_single_quotes or bare.partition(" #")[0].strip()
        if not _REFERENCE.search(value):
            yield name, value


def _is_secret_setting(name: str, value: str) -> bool:
    """Return whether the value of an option is a secret. This is stricter than `is_secret`."""
    # The word after a switch such as --use-token may be a path of tests, and not its value.
    if not is_secret(name, value) or os.path.exists(value):  # noqa: PTH110
        return False
    # Options such as --token-budget and --password-stdin mention a secret but do not take one. So
    # unless the last word of the name is the one that suggests a secret, as in --hf-token, a value
    # that is plain words or a number is not a secret.
    last_word = " " + _words_of(name).rpartition(" ")[2]
    if _SAYS_SECRET.search(last_word) or _MAY_SAY_SECRET.search(last_word):
        return True
    return not is_phrase(value) and not _WORD_OR_NUMBER.fullmatch(value)


def _in_url(name: str, value: str) -> NamedSecrets:
    """Yield the secrets in the login, the path and the query of each URL in the value."""
    if "://" in value:
        for url in URL_LOGIN.finditer(value):
            if password := url["password"]:
                spellings = (url["login"], password, unquote(password))
                yield from ((name, text) for text in spellings if len(text) >= SHORTEST)
        for user in _URL_USER.findall(value):
            if _is_token(user):
                yield from ((name, user), (name, unquote(user)))
        yield from _in_webhook_url(name, value)
    for parameter, given in _URL_PARAMETER.findall(value):
        if is_secret(parameter, given):
            yield name, given


def _in_webhook_url(name: str, value: str) -> NamedSecrets:
    """Yield the random parts of a webhook's URL, since anyone who has that URL can post to it."""
    if re.search(r"HOOKS?\b", _words_of(name)) or _URL_OF_WEBHOOK.search(value):
        for path in _URL_AFTER_HOST.findall(value):
            yield from ((name, part) for part in re.split(r"[/?&=@:]", path) if _looks_random(part))


def _looks_random(value: str) -> bool:
    """Return whether the value looks generated: it is long, has letters, and is not plain words."""
    has_letters = bool(re.search(r"[A-Za-z]", value))
    return len(value) >= SHORTEST and has_letters and not is_phrase(value)


def _is_token(value: str) -> bool:
    """Return whether a value with no name of its own is long enough to be a token.

    Plain words must be twice as long, because they may be a user's name, such as my-company.
    """
    return len(value) >= (2 * SHORTEST if is_phrase(value) else SHORTEST)


def _words_of(name: str) -> str:
    """Return a name's words in capitals, with one space between them: authToken is "AUTH TOKEN"."""
    words = " ".join(_WORD_OF_A_NAME.findall(name)).upper()
    return _JOINED_WORDS.sub(r"\1 \2", words)
