"""The flags of `fas-monai serve`."""

import ipaddress
import re
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, Field, PlainValidator, model_validator

from fas_monai.core.flags import About, Device, Flags, ResolvedPath
from fas_monai.core.text import split_option
from fas_monai.deploy.options import FieldsPerEye, Group, Threshold


def _title(text: str) -> str:
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title := text.strip()):
        raise ValueError("an AE title has 1 to 16 characters of ASCII, and no backslash")
    return title


class Caller(NamedTuple):
    title: str
    network: ipaddress.IPv4Network | ipaddress.IPv6Network


class Archive(NamedTuple):
    title: str
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.title}@{self.host}:{self.port}"


def _callers(value: Any) -> tuple[Caller, ...]:
    callers = []
    for entry in split_option(value):
        title, at, address = entry.rpartition("@")
        try:
            network = ipaddress.ip_network(address if at else "")
        except ValueError:
            raise ValueError("give each as AE@ADDRESS, such as CAMERA@10.0.0.5 or PACS@10.0.1.0/24") from None
        callers.append(Caller(_title(title), network))
    return tuple(callers)


def _archive(value: Any) -> Archive | None:
    if value is None:
        return None
    parts = re.fullmatch(r"(.+)@(?:\[([\w:.%]+)\]|([\w.-]+)):(\d{1,5})", str(value).strip())
    if not parts or not 0 < int(parts[4]) < 2**16:
        raise ValueError("give it as AE@HOST:PORT, such as ARCHIVE@10.0.0.9:104")
    return Archive(_title(parts[1]), parts[2] or parts[3], int(parts[4]))


def _address(text: str) -> str:
    return str(ipaddress.ip_address("127.0.0.1" if text == "localhost" else text))


class ServeOptions(Flags):
    port: Annotated[int, Field(ge=0, lt=2**16), About("The port to listen on. With 0, the log names a free one.")] = (
        11112
    )
    host: Annotated[
        str, AfterValidator(_address), About("The IP address to listen on. Any but a loopback address needs --callers.")
    ] = "127.0.0.1"
    ae_title: Annotated[str, AfterValidator(_title), About("The service's own AE title.")] = "FAS_MONAI"
    callers: Annotated[
        tuple[Caller, ...],
        PlainValidator(_callers),
        About("Who may connect, as AE@ADDRESS with commas between. An address may be a network, such as 10.0.1.0/24."),
    ] = ()
    forward: Annotated[
        Archive | None, PlainValidator(_archive), About("The archive that gets the reports, as AE@HOST:PORT.")
    ] = None
    threshold: Threshold = None
    group: Group = None
    fields: FieldsPerEye = None
    device: Device = None
    wait: Annotated[
        float, Field(ge=0, le=86_400), About("The seconds without a new image after which a visit is answered.")
    ] = 30
    max_megabytes: Annotated[
        float,
        Field(gt=0, le=4000),
        About("The largest instance that is taken, as it is sent and once it is decompressed."),
    ] = 256
    max_connections: Annotated[int, Field(ge=1, le=100), About("The most associations at one time.")] = 8
    max_backlog: Annotated[int, Field(ge=1, le=100_000), About("The most instances that wait to be scored.")] = 10_000
    certificate: Annotated[
        ResolvedPath | None, About("The service's certificate, as PEM. With it, callers must connect by TLS.")
    ] = None
    key: Annotated[ResolvedPath | None, About("The certificate's private key, if it is in a file of its own.")] = None
    callers_ca: Annotated[ResolvedPath | None, About("Callers must show a certificate that this authority signed.")] = (
        None
    )
    forward_ca: Annotated[
        ResolvedPath | None,
        About("Forward by TLS, to an archive whose certificate this authority signed for its host."),
    ] = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not ipaddress.ip_address(self.host).is_loopback and not self.callers:
            raise ValueError(f"Other machines can reach --host {self.host}: list those that may with --callers.")
        for flag, needed in (("key", "certificate"), ("callers_ca", "certificate"), ("forward_ca", "forward")):
            if getattr(self, flag) and not getattr(self, needed):
                raise ValueError(f"--{flag} needs --{needed}.")
        return self
