"""What users type for `imexd wait`."""

import pytest

from imexd.cli.node_list import names_in
from imexd.cli.wait import endpoint_of
from imexd.common.problem import SettingError


@pytest.mark.parametrize(
    "lists",
    [["a,b"], ["a", "b"], [" a , b,"], ["a b a"], ["\ufeff# the job\r\na\r\n\r\nb # x\r\n"]],
)
def test_nodes_may_be_listed_in_any_usual_way(lists):
    assert names_in(lists) == ["a", "b"]


def test_slurms_host_lists_are_expanded():
    assert names_in(["g[08-10,3],x", "r[1-2]t[1,2]"]) == (
        ["g08", "g09", "g10", "g3", "x", "r1t1", "r1t2", "r2t1", "r2t2"]
    )


@pytest.mark.parametrize(
    "text",
    [
        "",
        " ,",
        "gpu[4-1]",
        "gpu[1-",
        "g[1-999999999]",
        "g" + "[1]" * 999,
        "$(NODES)",
        "a\x1b[2J",
        ",".join(map(str, range(1025))),
    ],
)
def test_a_list_that_cannot_be_meant_is_refused(text):
    with pytest.raises(SettingError, match="--nodes"):
        names_in([text])


@pytest.mark.parametrize(
    ("url", "endpoint"),
    [
        ("http://10.0.0.1:9410", ("10.0.0.1", 9410, "", False)),
        (" 10.0.0.1:9410/ ", ("10.0.0.1", 9410, "", False)),
        ("http://node:9410/status", ("node", 9410, "", False)),
        ("http://[fd00::1]:9410", ("fd00::1", 9410, "", False)),
        ("http://fd00::1:9410", ("fd00::1", 9410, "", False)),
        ("HTTPS://proxy/node/a/", ("proxy", 443, "/node/a", True)),
    ],
)
def test_a_url_is_read_as_it_was_meant(url, endpoint):
    assert endpoint_of(url) == endpoint


@pytest.mark.parametrize(
    "url", ["", "http://", "http://:9410", "ftp://a", "http://a:70000", "http://$(HOST_IP):9410"]
)
def test_any_other_url_is_refused(url):
    with pytest.raises(SettingError, match="--url"):
        endpoint_of(url)
