"""Where this system keeps its certificate authorities. A wheel's OpenSSL knows only where its build machine did."""

import os
from collections.abc import Mapping

BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Ubuntu, Arch
    "/etc/pki/tls/certs/ca-bundle.crt",  # RHEL, Fedora
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  # Fedora, where it has dropped that link
    "/etc/ssl/ca-bundle.pem",  # SUSE
    "/etc/ssl/cert.pem",
)


def added_to(env: Mapping[str, str]) -> dict[str, str]:
    """The environment for a native program. A user who has chosen the authorities keeps that choice."""
    bundle = next(filter(os.path.isfile, BUNDLES), None)
    chosen = env.get("SSL_CERT_FILE") or env.get("SSL_CERT_DIR")
    return {**env, "SSL_CERT_FILE": bundle} if bundle and not chosen else dict(env)
