"""Puts the floodmark binary into the wheel, which then suits only this machine's platform."""

import os
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BinaryHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        checkout = Path(self.root).parent
        binary = checkout / os.environ.get("FLOODMARK_BINARY", "target/dist/floodmark")
        if not binary.is_file():
            raise FileNotFoundError(f"{binary} is missing; run `cargo build --profile dist`, or set FLOODMARK_BINARY")
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["tag"] = f"py3-none-{platform}"
        build_data["pure_python"] = False
        build_data["shared_scripts"][str(binary)] = "floodmark"
        build_data["force_include"][str(checkout / "LICENSE")] = "floodmark/LICENSE"
