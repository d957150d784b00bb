#!/bin/sh
# Usage: sanitize.sh SANITIZERS. Runs the C++ tests under them, through the Metal simulator.
set -eu
folder=build/$(echo "$1" | tr , -)

tools/build.sh "$folder" -DTENSORSMITH_SANITIZE="$1" -DTENSORSMITH_CUDA=OFF \
  -DCMAKE_CXX_COMPILER=clang++-19 -DCMAKE_BUILD_TYPE=None
ctest --test-dir "$folder" --output-on-failure --no-tests=error
