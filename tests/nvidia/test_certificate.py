import subprocess

import pytest

from imexd.common.problem import ImexdError
from imexd.nvidia.imex.certificate import name_in
from tests.support.tools import tool


@pytest.mark.parametrize(
    ("alternatives", "expected"),
    [
        ("IP:10.0.0.1,DNS:imex.example.com,DNS:other", "imex.example.com"),
        ("DNS:*.rack.example.com", "imex.rack.example.com"),
        ("", "common"),
        ("IP:10.0.0.1", ""),
    ],
)
def test_the_name_is_one_that_the_certificate_is_valid_for(tmp_path, alternatives, expected):
    openssl, path = tool("openssl"), tmp_path / "tls.crt"
    make = [openssl, "req", "-x509", "-newkey", "ed25519", "-noenc", "-subj", "/O=a/CN=common"]
    make += ["-addext", f"subjectAltName={alternatives}"] if alternatives else []
    subprocess.run([*make, "-keyout", tmp_path / "tls.key", "-out", path], check=True)

    assert name_in(path) == expected
    if expected:
        verify = [openssl, "verify", "-CAfile", path, "-verify_hostname", expected, path]
        assert subprocess.run(verify).returncode == 0


@pytest.mark.parametrize("name", ["missing", "text"])
def test_what_is_no_certificate_is_named(tmp_path, name):
    (tmp_path / "text").write_text("not PEM\n")
    with pytest.raises(ImexdError, match=f"PEM certificate from .*{name}"):
        name_in(tmp_path / name)
