"""The name in a certificate, for a rack whose nodes all present the same one."""

from pathlib import Path

from imexd.common.problem import ImexdError


def name_in(path: str | Path) -> str:
    """A host name that it is valid for, or "" if it lists only addresses."""
    import ssl

    try:
        # Validate first: if the decoder fails, its error resurfaces in the next TLS read.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
        # This is private, and covered by a test. The public API decodes only a peer's certificate.
        fields = ssl._ssl._test_decode_cert(path)  # type: ignore[attr-defined]
    except OSError:
        raise ImexdError(
            "bad-config",
            f"cannot read a PEM certificate from {path}",
            "give the TLS Secret a tls.crt, or set IMEX_SECURITY_TARGET_OVERRIDE to the name in it",
        ) from None
    alternatives = fields.get("subjectAltName", ())
    names = [name for kind, name in alternatives if kind == "DNS"]
    if not alternatives:
        names = [name for part in fields["subject"] for kind, name in part if kind == "commonName"]
    return next((name.replace("*", "imex") for name in names if name.isprintable()), "")
