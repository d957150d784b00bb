#!/bin/sh
# Usage: build.sh FOLDER [CMAKE OPTION...]. Builds with the tests, and on Linux the Metal simulator.
set -eu
folder=$1
shift

metal=AUTO
if [ "$(uname)" = Linux ]; then
  if command -v clang++-19 >/dev/null || [ -n "${CI:-}" ]; then
    metal=SIM
  else
    echo "Without clang 19 there is no Metal simulator, so mps will not be tested." >&2
  fi
fi
cmake -S . -B "$folder" -G Ninja -DTENSORSMITH_TESTS=ON -DTENSORSMITH_METAL=$metal \
  -DPython_EXECUTABLE="$(command -v python)" -DCMAKE_EXPORT_COMPILE_COMMANDS=ON "$@"
cmake --build "$folder"
