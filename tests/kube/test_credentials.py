"""A pod's credentials, which imexd reads itself, against a real API server."""

import shutil

import certifi
import pytest

from imexd.kube import credentials
from imexd.kube.api import Api, ApiError, path_of


@pytest.fixture
def account(rack, tmp_path, monkeypatch):
    environment = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    monkeypatch.setattr("os.environ", environment | {"KUBERNETES_SERVICE_PORT": rack.cluster.port})
    monkeypatch.setattr(credentials, "ACCOUNT", tmp_path)
    shutil.copy(rack.cluster.ca, tmp_path / "ca.crt")
    (tmp_path / "token").write_text(rack.token + "\n")
    return tmp_path


def test_each_request_carries_the_token_that_is_mounted_now(rack, account):
    api = Api()
    with pytest.raises(ApiError, match="403"):
        api.request("GET", path_of("secrets", rack.namespace))
    (account / "token").write_text(rack.cluster.admin_token)
    assert api.request("GET", path_of("secrets", rack.namespace))["items"] == []


def test_a_server_that_the_mounted_authority_did_not_sign_is_refused(account):
    shutil.copy(certifi.where(), account / "ca.crt")
    with pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"):
        Api().request("GET", "/version")


def test_a_missing_token_is_named(account):
    (account / "token").unlink()
    with pytest.raises(ApiError, match="mount the service account token"):
        Api().connect()


@pytest.mark.parametrize("resource", ["leases", "nosuchkinds"])
def test_the_servers_own_404_is_believed(rack, account, resource):
    (account / "token").write_text(rack.cluster.admin_token)
    for path in (path_of(resource, rack.namespace, "absent"), f"/apis/no.example/v1/{resource}"):
        with pytest.raises(ApiError) as raised:
            Api().request("GET", path)
        assert raised.value.status == 404


def test_a_given_kubeconfig_wins_over_the_pods_account(rack, account):
    path = rack.cluster.write_kubeconfig(account / "config", {"token": rack.cluster.admin_token})
    assert Api(kubeconfig=path).request("GET", path_of("secrets", rack.namespace))["items"] == []
    with pytest.raises(ApiError, match=r"No such file.*absent"):
        Api(kubeconfig=account / "absent").default_namespace()


@pytest.mark.parametrize(
    ("expired", "code", "fix"),
    [(True, "api-credentials", "log in again"), (False, "api-forbidden", "grant that verb")],
)
def test_an_expired_login_is_told_from_a_missing_permission(rack, account, expired, code, fix):
    user = {"token": "expired" if expired else rack.token}
    api = Api(kubeconfig=rack.cluster.write_kubeconfig(account / "config", user))
    with pytest.raises(ApiError, match=fix) as raised:
        api.request("GET", path_of("secrets", rack.namespace))
    assert raised.value.problem.code == code
