"""Certificates that follow from a token. Whoever has the token can issue one that the others trust, and nobody else."""

import datetime
import hashlib
import ipaddress
from collections.abc import Sequence
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_AUTHORITY = "raymx authority"
_PEM = serialization.Encoding.PEM


class Credentials(NamedTuple):
    """Each is in PEM."""

    authority: bytes
    certificate: bytes
    key: bytes


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _unsigned(subject: str, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    """It is valid whatever a node's clock says. It ends with the token."""
    builder = x509.CertificateBuilder(
        issuer_name=_name(_AUTHORITY),
        subject_name=_name(subject),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.datetime(1970, 1, 1),
        not_valid_after=datetime.datetime(9999, 1, 1),
    )
    return builder.add_extension(x509.BasicConstraints(ca=subject == _AUTHORITY, path_length=None), critical=True)


def issue(token: bytes, addresses: Sequence[str] = ()) -> Credentials:
    """For a new key, on a node with these IP addresses."""
    secret = hashlib.sha256(b"raymx authority " + token).digest()[:31]  # Below the order of the curve.
    authority_key = ec.derive_private_key(1 + int.from_bytes(secret, "big"), ec.SECP256R1())
    key = ec.generate_private_key(ec.SECP256R1())
    names = [x509.DNSName("localhost"), *(x509.IPAddress(ipaddress.ip_address(each)) for each in addresses)]
    own = _unsigned("raymx node", key).add_extension(x509.SubjectAlternativeName(names), critical=False)
    return Credentials(
        _unsigned(_AUTHORITY, authority_key).sign(authority_key, hashes.SHA256()).public_bytes(_PEM),
        own.sign(authority_key, hashes.SHA256()).public_bytes(_PEM),
        key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )
