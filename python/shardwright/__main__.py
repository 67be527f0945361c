"""The `shardwright` command."""

import shutil
import signal
import sys
import sysconfig

from . import _native


def main() -> int:
    # Python would hold Ctrl-C back until the command is done.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    script = None if sys.argv[0].endswith(".py") else shutil.which(sys.argv[0])
    program = script or shutil.which("shardwright", path=sysconfig.get_path("scripts"))
    return _native.main(["shardwright", *sys.argv[1:]], program)


if __name__ == "__main__":
    sys.exit(main())
