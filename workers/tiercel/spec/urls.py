"""Checks the object store URLs that may stand where a path does."""

import re

from tiercel.errors import InputError

_SCHEMES = ("s3", "gs", "az")
_URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*)://(?P<bucket>[^/]*)(?P<key>.*)", re.DOTALL)


def is_url(name: str) -> bool:
    """Tell whether a name begins with a scheme, supported or not."""
    return bool(_URL.match(name))


def checked_url(name: str) -> str:
    """Check a bucket's URL, and give it without a trailing slash. No error quotes a URL that may hold a secret."""
    url = _URL.match(name)
    if not url or url["scheme"] not in _SCHEMES:
        raise InputError("a URL must begin with s3://, gs:// or az://; copy anything else to one of those, or a folder")
    if "@" in url["bucket"] or re.search(r":\D", url["bucket"]) or re.search(r"\?[\w-]+=", name):
        raise InputError("a URL cannot hold credentials or a query; set the provider's variables on every machine")
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", url["bucket"], re.ASCII):
        raise InputError(f"{name} must go on with a bucket's name; a host and port belong in AWS_ENDPOINT_URL")
    if {"", ".", ".."} & set(url["key"].removesuffix("/").split("/")[1:]) or not name.isprintable():
        raise InputError(f"{name!r} has an empty part, '.', '..' or a control character; write the key plainly")
    return name.removesuffix("/")


def path_or_url(name: str) -> str:
    """Check a spec's value if it is a URL. A path stays as it is."""
    return checked_url(name) if is_url(name) else name
