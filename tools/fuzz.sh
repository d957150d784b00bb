#!/bin/sh
# Usage: fuzz.sh [LIBFUZZER OPTION...]. Fuzzes the Python and C++ parsers together, under ASan.
set -eu
folder=$PWD/build/fuzz

cmake -S . -B "$folder" -G Ninja -DTENSORSMITH_PYTHON=ON -DTENSORSMITH_CUDA=OFF \
  -DTENSORSMITH_SANITIZE=address,fuzzer-no-link -DCMAKE_CXX_COMPILER=clang++-19 \
  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=-O1 -DPython_EXECUTABLE="$(command -v python)"
cmake --build "$folder"

# ASan looks for C++'s exception functions as it starts, which is before Python would load them.
runtime="$(python -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so libstdc++.so.6"
LD_PRELOAD=$runtime PYTHONPATH=$folder/python PYTHONMALLOC=malloc \
  ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=16:malloc_context_size=2 \
  python tests/python/fuzzing.py "$folder/corpus" -artifact_prefix="$folder/" "$@"
