"""What lets the shell driver's template render on releases with six variables and with eight."""

import re

from imexd.version import VERSION
from tests.support.tools import MANIFESTS

TEMPLATE = (MANIFESTS / "dra-shell/compute-domain-daemon.tmpl.yaml").read_text()
SIX = {
    "Namespace",
    "GenerateName",
    "Finalizer",
    "ComputeDomainLabelKey",
    "ComputeDomainLabelValue",
    "ResourceClaimTemplateName",
}


def test_only_the_six_variables_are_named_outside_the_guard_that_counts_their_names():
    guard = re.search(r'\{\{ if ne .*"%v%(\d+)s".*\{\{ end \}\}', TEMPLATE, re.DOTALL)

    assert int(guard[1]) == sum(len(f"{name}:") for name in SIX)
    assert set(re.findall(r"[ (]\.([A-Z]\w+)", TEMPLATE.replace(guard[0], ""))) == SIX


def test_the_image_for_releases_that_pass_none_is_this_version():
    assert f'$image := "imexd:{VERSION}"' in TEMPLATE
