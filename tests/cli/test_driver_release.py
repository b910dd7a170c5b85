"""Which of NVIDIA's releases a pod's environment is from."""

import pytest

from imexd.cli import driver
from imexd.common.problem import ImexdError

POD = {"COMPUTE_DOMAIN_UUID": "u", "POD_NAME": "p"}


@pytest.mark.parametrize(
    ("gates", "rows_in_domain", "may_patch_pod", "addressing"),
    [
        ("Novel=true,ComputeDomainCliques=true,IMEXDaemonsWithDNSNames=true,", False, True, "auto"),
        ("Novel=true,", False, True, "auto"),
        ("ComputeDomainCliques=false,IMEXDaemonsWithDNSNames=true,", True, True, "auto"),
        ("ComputeDomainCliques=false,IMEXDaemonsWithDNSNames=false,", True, True, "ips"),
        ("IMEXDaemonsWithDNSNames=true,MPSSupport=false,", True, False, "auto"),
        ("IMEXDaemonsWithDNSNames=false,", True, False, "ips"),
    ],
)
def test_the_gates_say_where_the_rows_are(gates, rows_in_domain, may_patch_pod, addressing):
    loaded = driver.load({**POD, "FEATURE_GATES": gates})
    found = loaded.rows_in_domain, loaded.may_patch_pod, loaded.addressing
    assert found == (rows_in_domain, may_patch_pod, addressing)


@pytest.mark.parametrize(
    ("environ", "words"),
    [
        ({"COMPUTE_DOMAIN_UUID": "u"}, "driver v25.3"),
        ({"POD_NAME": "p"}, "enable CDI"),
        ({"POD_NAME": "p", "COMPUTE_DOMAIN_DAEMONSET_UID": "u"}, "static daemons"),
        (
            {**POD, "FEATURE_GATES": "ComputeDomainCliques=true,IMEXDaemonsWithDNSNames=false"},
            "IMEXDaemonsWithDNSNames=false",
        ),
    ],
)
def test_a_pod_that_cannot_work_is_refused(environ, words):
    with pytest.raises(ImexdError, match=words):
        driver.load(environ)
