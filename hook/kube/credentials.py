"""A connection to the API server, from KUBECONFIG or else the pod's service account.

There is no third choice: an administrator's ~/.kube/config may name some other cluster.
"""

import json
import os
import ssl

import httpx2
import yaml
from lightkube import ConfigError as KubeConfigError
from lightkube import KubeConfig, SingleConfig
from lightkube.config.client_adapter import ConnectionParams
from lightkube.config.models import Cluster, NameValue, User, UserExec

from hook import __version__, files
from hook.errors import ConfigError, describe
from hook.kube import identity

SIZE_LIMIT = files.MIB
_EXEC_V1 = "client.authentication.k8s.io/v1"
_MALFORMED = (KubeConfigError, AttributeError, LookupError, TypeError, ValueError, RecursionError)


def connect() -> httpx2.Client:
    paths = [path for path in os.environ.get("KUBECONFIG", "").split(":") if path]
    source = f"KUBECONFIG ({':'.join(paths)})" if paths else "the pod's service account"
    try:
        config = _from_files(paths) if paths else _from_pod()
        # With no address, lightkube would try port 8080 of this machine.
        server = config.cluster.server
        if server == Cluster().server or httpx2.URL(server).scheme not in ("http", "https"):
            raise ValueError("the server's address must begin with https://")
        options = ConnectionParams().httpx_params(config._replace(user=config.user or User()))
        # Go accepts the certificates of older clusters, which lack what Python 3.13 insists on.
        options["verify"].verify_flags &= ~ssl.VERIFY_X509_STRICT
        return httpx2.Client(**options, headers={"User-Agent": f"gpuhook/{__version__}"})
    except (OSError, yaml.YAMLError, httpx2.InvalidURL, *_MALFORMED) as error:
        raise ConfigError(f"cannot use {source}: {_reason(error)}", "mend it") from None


def _from_files(paths: list[str]) -> SingleConfig:
    """As in kubectl, the first file to define a name wins, and missing files are passed over."""
    paths = [identity.in_pod(path) if path.startswith("/") else path for path in paths]
    present = [path for path in paths if os.path.exists(path)] or paths[:1]
    merged = KubeConfig(clusters={}, contexts={})
    for path in reversed(present):
        part = _parse(path)
        merged.clusters.update(part.clusters)
        merged.contexts.update(part.contexts)
        merged.users.update(part.users)
        merged.current_context = part.current_context or merged.current_context
    config = merged.get()
    assert config is not None
    return config


def _parse(path: str) -> KubeConfig:
    document = yaml.safe_load(files.read(path, SIZE_LIMIT))
    if not isinstance(document, dict):
        raise ValueError("it is not a kubeconfig")
    lists = {key: document.get(key) or [] for key in ("clusters", "contexts", "users")}
    config = KubeConfig.from_dict({**document, **lists})

    def beside(name: str | None) -> str | None:
        if name and name.startswith("/"):
            return identity.in_pod(name)
        return name and os.path.join(os.path.dirname(os.path.abspath(path)), name)

    for cluster in config.clusters.values():
        cluster.certificate_auth = beside(cluster.certificate_auth)
    for user in config.users.values():
        user.token_file = beside(user.token_file)
        user.client_cert = beside(user.client_cert)
        user.client_key = beside(user.client_key)
        user.token = user.token and user.token.strip()
        if user.exec and user.exec.apiVersion == _EXEC_V1:
            _ask_for_v1(user.exec)
    return config


def _ask_for_v1(plugin: UserExec) -> None:
    """lightkube knows only v1beta1, whose answer has the same shape."""
    request = {"apiVersion": _EXEC_V1, "kind": "ExecCredential", "spec": {"interactive": False}}
    variable = NameValue(name="KUBERNETES_EXEC_INFO", value=json.dumps(request))
    plugin.env = [*(plugin.env or []), variable]
    plugin.apiVersion = f"{_EXEC_V1}beta1"


def _from_pod() -> SingleConfig:
    account = identity.in_pod(identity.SERVICE_ACCOUNT)
    if "KUBERNETES_SERVICE_HOST" not in os.environ or not os.path.exists(f"{account}/token"):
        raise ConfigError(
            "no Kubernetes credentials", "run in a pod with a service account, or set KUBECONFIG"
        )
    config = KubeConfig.from_service_account(account).get()
    assert config is not None
    return config


def _reason(error: Exception) -> str:
    """Never the text around a fault: it may be a token."""
    if isinstance(error, yaml.YAMLError):
        mark = getattr(error, "problem_mark", None)
        return f"line {mark.line + 1} is not valid YAML" if mark else "it is not valid YAML"
    if isinstance(error, KeyError):
        return f"{error} is missing"
    if isinstance(error, OSError):
        return describe(error)
    if isinstance(error, AttributeError | TypeError | RecursionError):
        return "it is not a kubeconfig"
    return str(error)
