"""python -m tests.lab test|run|fetch|setup"""

import argparse
import os
import signal
import sys

from tests.lab import labs, parts, runner
from tests.lab.base import LabError


def make_parser():
    parser = argparse.ArgumentParser(prog="python -m tests.lab", allow_abbrev=False)
    verbs = parser.add_subparsers(dest="verb", required=True)
    test = verbs.add_parser(
        "test", help="run system tests; other arguments go to pytest", allow_abbrev=False
    )
    test.add_argument("--lab", action="append", choices=labs.LABS, help="only in this lab")
    test.add_argument("--slow", action="store_true", help="also the tests marked slow")
    run = verbs.add_parser("run", help="run the command after -- in a lab")
    run.add_argument("lab", choices=labs.LABS)
    run.add_argument("--parts", nargs="+", action="extend", default=[], metavar="PART")
    fetch = verbs.add_parser("fetch", help="build parts and print their paths, or list the parts")
    fetch.add_argument("parts", nargs="*", metavar="PART")
    verbs.add_parser("setup", help="install the host packages that systemd labs and guests need")
    return parser


def main(argv):
    parser = make_parser()
    split = argv.index("--") if "--" in argv else len(argv)
    options, rest = parser.parse_known_args(argv[:split])
    command = argv[split + 1 :]
    if options.verb == "test":
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        return runner.run_tests(options.lab, options.slow, rest + command)
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if options.verb == "run":
        if not command:
            parser.error("give the command after --")
        line = labs.prepare(options.lab, options.parts, command)
        # Python ignores it, and the command would inherit that.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execvp(line[0], line)
    elif options.verb == "fetch":
        print(*([parts.path(name) for name in options.parts] or sorted(parts.known())), sep="\n")
    else:
        labs.set_up_host()
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except LabError as error:
        sys.exit(f"lab: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
