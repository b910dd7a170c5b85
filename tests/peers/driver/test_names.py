import pytest

from imexd.peers.driver import names


@pytest.mark.parametrize(
    ("form", "eleventh"),
    [
        ("plain", "compute-domain-daemon-0010"),
        ("unpadded", "compute-domain-daemon-10"),
        # FNV-1a of "foobar" is the published 0xbf9cf968, or 3214735720. 0-9 encode as 456789bcdf.
        ("hashed", "compute-domain-daemon-7658c79c64-0010"),
        ("compute-domain-daemon-5e7f03ab", "compute-domain-daemon-5e7f03ab-0010"),
    ],
)
def test_slot_names_are_those_of_nvidias_daemon_and_the_first_tells_the_form(form, eleventh):
    lines = names.slot_names(form, "foobar", 11)
    assert (lines[-1], names.form_of(lines[0], "foobar")) == (eleventh, form)


@pytest.mark.parametrize(
    "line",
    [
        "compute-domain-daemon-5e7f03ab-0001",
        "compute-domain-daemon-a other.host-0000",
        "compute-domain-daemon-a\n-0000",
        "hashed-0000",
        "10.0.0.1",
        "",
    ],
)
def test_any_other_first_line_tells_no_form(line):
    assert names.form_of(line, "foobar") is None
