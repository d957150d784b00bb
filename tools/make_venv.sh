#!/bin/sh
# Usage: make_venv.sh [PYTHON]. Makes .venv with Python 3.10 or later, or says what to install.
set -eu

is_new_enough() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; }

if is_new_enough .venv/bin/python; then
  exit
fi

# A Mac's own python3 is 3.9, and newer ones are installed beside it.
for python in ${1:-python3 python3.13 python3.12 python3.11 python3.10 python3.14}; do
  is_new_enough "$python" || continue
  "$python" -m venv --clear .venv && exit
  rm -rf .venv
  echo "$python could not make .venv. On Debian or Ubuntu: sudo apt-get install python3-venv" >&2
  exit 1
done

found=$("${1:-python3}" --version 2>/dev/null) || found="not installed"
cat >&2 <<END
tensorsmith needs Python 3.10 or later, and ${1:-python3} is $found.
Install one from https://www.python.org/downloads/, or on a Mac with: brew install python
Then run make again, with PYTHON=/path/to/python if it is not on the PATH.
END
exit 1
