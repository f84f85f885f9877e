#!/usr/bin/env python3
"""Makes the first inputs of each fuzz target, from the tests' fixtures and kernels."""

import gzip
import json
import re
import struct
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests/fixtures"
PTX_ONLY = "-gencode=arch=compute_75,code=compute_75"
# Without the usual padding, so that most of a file matters.
LIBRARY = "-shared -Xcompiler -fPIC -cudart none -Xlinker -s,-z,noseparate-code,-z,norelro"


def nvcc(arguments: str, release: str = "13.0") -> bytes:
    cuda = ROOT / f".test-tools/cuda-{release}/nvidia/cu13"
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output")
        command: list[str | Path] = [cuda / "bin/nvcc", *arguments.split(), "-L", cuda / "lib", "-o", output]
        subprocess.run(command, cwd=ROOT / "tests/kernels", check=True)
        return output.read_bytes()


def texts() -> list[bytes]:
    pastes = re.split(r"(?m)^=== .*\n", (FIXTURES / "pastes.txt").read_text())[1:]
    examples = re.findall(r"(?s)```text\n(.*?)```", (ROOT / "docs/findings.md").read_text())
    rows = (ROOT / "crates/logs/data/messages.tsv").read_text().splitlines()
    patterns = [row.split("\t")[-1] for row in rows if "\t" in row]
    messages = [re.sub(r"{\W+}", "", re.sub(r"{\w+}", field, own)) for own in patterns for field in ["1", "12.4"]]
    groups = ["\n".join(messages[at : at + 8]) for at in range(0, len(messages), 8)]
    return [own.encode() for own in pastes + examples + groups] + [pastes[0].encode("utf-16")]


def binaries() -> list[bytes]:
    return [
        nvcc(f"{PTX_ONLY} {LIBRARY} main.cu"),
        nvcc(f"{PTX_ONLY} {LIBRARY} -Xcompiler -fuse-ld=lld --no-compress main.cu"),
        nvcc(f"{PTX_ONLY} {LIBRARY} -DSPLIT -rdc=true main.cu twice.cu"),
        nvcc(f"-arch=sm_80 {LIBRARY} --concat main.cu", "13.5"),
        nvcc("-arch=sm_80 -fatbin --compress-mode=speed -Xptxas -O1 main.cu"),
    ]


def other_code() -> list[bytes]:
    built = nvcc("-arch=sm_80 -c main.cu")
    member = b"main.o/".ljust(48) + b"%-10d`\n" % len(built) + built
    fatbin = nvcc("-arch=sm_80 -fatbin --concat main.cu", "13.5")
    table = struct.pack("<HH16x8s8xII16x", 0x8664, 1, b".nv_fatb", len(fatbin), 128)
    return [
        built,
        fatbin,
        b"!<arch>\n" + member,
        b"!<thin>\n" + b"//".ljust(48) + b"8         `\nmain.o/\n",
        b"MZ".ljust(60, b"\0") + b"\x40\0\0\0PE\0\0" + table + fatbin,
        nvcc("-ptx main.cu"),
        nvcc("-arch=sm_100 -cubin main.cu"),
    ]


def caches(bundle: Path) -> tuple[list[bytes], list[bytes]]:
    with tarfile.open(bundle) as archive:
        manifest, entry = (file.read() for own in archive if (file := archive.extractfile(own)))
        name = archive.getnames()[1].encode()
    index = struct.pack("<IIQQQ", 0x41, 1, len(entry) - 28, 1, len(entry) - 28)
    short = struct.pack("<IQQQ", 0x41, 40, 8, 0) + entry[28:68] + bytes(8)
    manifest = re.sub(rb"[0-9a-f]{64}", b"CHECKSUM", manifest)
    start = b"0manifest.json\n" + manifest + b"\xfe"
    return [bytes([len(index)]) + index + own for own in (entry, short)], [
        bundle.read_bytes(),
        start + b"0" + name + b"\n" + short,
        start + b"0./" + name + b"\n" + short + b"\xfe5cache/\n\xfe0cache/._a\n",
        start + b"0" + name + b"\n" + short + b"\xfeLlong\ncache/../a\xfe2link\n",
    ]


def reports() -> list[bytes]:
    saved = [json.loads(path.read_text()) for path in FIXTURES.glob("*-report-1.json")]
    bare = [{"schema": 1, "tool_version": "0", "command": "check", "evidence": {}}]
    parts = [{**bare[0], "evidence": {key: part}} for own in saved for key, part in own["evidence"].items()]
    return [json.dumps(own, separators=(",", ":")).encode() for own in saved + bare + parts]


def recordings() -> list[bytes]:
    """The start and the end of each, with a few of the events between, so that it stays small."""
    shortened = []
    for path in FIXTURES.glob("recordings/*.jsonl.gz"):
        lines = gzip.decompress(path.read_bytes()).splitlines(keepends=True)
        events = [line for line in lines[6:-1] if len(line) < 4000]
        shortened.append(b"".join(lines[:6] + events[:: len(events) // 30 + 1] + lines[-1:]))
    return shortened


def main() -> None:
    folder, linked = Path(sys.argv[1]), binaries()
    cache, bundle = caches(FIXTURES / "cache-bundle-1.tar.gz")
    seeds = dict(text=texts(), fatbin=linked + other_code(), bake=linked, cache=cache, bundle=bundle, report=reports(), recording=recordings())
    cubin = nvcc("-arch=sm_90 -cubin main.cu")
    for target, inputs in seeds.items():
        (folder / target).mkdir(parents=True)
        for number, contents in enumerate(inputs):
            (folder / target / str(number)).write_bytes(contents)
    (folder / "sm_90.cubin").write_bytes(cubin)


main()
