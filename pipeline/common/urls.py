"""Parse a URL so that its credentials are redacted wherever it is displayed."""

import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import quote, unquote

# One slash is accepted because `Path` collapses gs://a to gs:/a. A one-letter scheme is a Windows
# drive. A password may contain a slash, but 8020 in hdfs://host:8020/a@b is a port. A question
# mark is a glob wildcard unless `name=` follows it.
_URL_PATTERN = re.compile(
    r"(?s)(?P<scheme>[A-Za-z][\w+.-]+):/{1,2}"
    r"(?:(?P<login>[^/:?]*(?::[^/]*)?|(?<!hdfs://)[^/:?]*:[^@]*[^/]*)@)?"
    r"(?P<host>[^/?]*)(?P<path>.*?)(?:\?(?P<options>[-\w]+=.*))?"
)


@dataclass(frozen=True)
class Url:
    """`scheme://login@host/path?options`. `str` and `repr` omit `login` and `options`."""

    scheme: str
    host: str
    path: str
    login: str = field(repr=False)
    options: str = field(repr=False)

    @classmethod
    def from_string(cls, text: str) -> Self | None:
        """Return the URL in `text`, or None if `text` is a local path."""
        match = _URL_PATTERN.fullmatch(text)
        return cls(**match.groupdict("")) if match else None

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}{self.path}"

    def format_root(self, scheme: str) -> str:
        """Return the URL of the bucket or host under `scheme`, including the credentials.

        Pass it only to the library that connects, and never to a message.
        """
        login = quote(unquote(self.login), safe=":") + "@" if self.login else ""
        query = f"?{self.options}" if self.options else ""
        return f"{scheme}://{login}{self.host}/{query}"
