"""TLS 1.2 or later, toward the callers and toward the archive."""

import ssl
from pathlib import Path

from fas_monai.core.errors import InputError
from fas_monai.deploy.serve.options import ServeOptions


def _context(protocol: int, options: ServeOptions, authority: Path | None, flag: str) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        if options.certificate:
            context.load_cert_chain(options.certificate, options.key, password="")  # A service cannot prompt for one.
    except OSError as error:
        raise InputError(
            f"--certificate and --key must be a matching pair in PEM, with no password: {error}"
        ) from error
    try:
        if authority:
            context.load_verify_locations(authority)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise InputError(f"--{flag} must be a certificate in PEM: {error}") from error
    return context


def toward_callers(options: ServeOptions) -> ssl.SSLContext | None:
    return _context(ssl.PROTOCOL_TLS_SERVER, options, options.callers_ca, "callers_ca") if options.certificate else None


def toward_archive(options: ServeOptions) -> ssl.SSLContext | None:
    return _context(ssl.PROTOCOL_TLS_CLIENT, options, options.forward_ca, "forward_ca") if options.forward_ca else None
