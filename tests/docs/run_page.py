"""Runs the `sh` and `python` blocks of a page in order, in the current directory."""

import ast
import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
EXITS = re.compile(r"^(.*?) +# exits (\d)\b.*$", re.MULTILINE)


def run_shell(code):
    script = EXITS.sub(r"\1 && exit 99 || test $? = \2", code)
    directory_file = Path(sys.argv[2])
    subprocess.run(["bash", "-exc", f'{script}\npwd > "$0"', directory_file], check=True)
    os.chdir(directory_file.read_text().strip())


def run_python(code, names):
    compiled = compile(code, "<docs>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if awaitable := eval(compiled, names):
        asyncio.run(awaitable)


if __name__ == "__main__":
    names = {"__name__": "__main__"}
    for language, code in BLOCK.findall(Path(sys.argv[1]).read_text()):
        if language == "sh":
            run_shell(code)
        else:
            run_python(code, names)
