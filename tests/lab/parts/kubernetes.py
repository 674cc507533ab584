"""etcd, Kubernetes and Helm, in env/bin, with the lab cluster's keys beside them."""

from tests.lab.base import sh
from tests.lab.parts import part
from tests.lab.toolchain import conda_env

PACKAGES = (
    "etcd",
    "kubernetes-server=1.34",
    "kubernetes-node=1.34",
    "kubernetes-client=1.34",
    "kubernetes-helm=4",
    "openssl",
)


@part("kubernetes")
def kubernetes(directory):
    conda_env(directory / "env", *PACKAGES)
    # Self-signed. The key signs the service accounts' tokens too.
    sh(
        *(directory / "env/bin/openssl", "req", "-x509", "-nodes", "-days", "36500"),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-subj", "/CN=lab"),
        *("-addext", "subjectAltName=IP:127.0.0.1"),
        *("-keyout", directory / "key.pem", "-out", directory / "certificate.pem"),
    )
