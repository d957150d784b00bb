#!/bin/sh
# Usage: fuzz.sh [LIBFUZZER OPTION...]. Under ASan and UBSan, fuzzes the core by itself and, side by
# side and with the same corpus, the core and the Python package together.
set -eu
folder=$PWD/build/fuzz

cmake -S . -B "$folder" -G Ninja -DTENSORSMITH_PYTHON=ON -DTENSORSMITH_TESTS=ON \
  -DTENSORSMITH_CUDA=OFF -DTENSORSMITH_SANITIZE=address,undefined,fuzzer-no-link \
  -DCMAKE_CXX_COMPILER=clang++-19 -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=-O1 \
  -DPython_EXECUTABLE="$(command -v python)"
cmake --build "$folder" --target _core catalog_fuzzer

export ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=16:malloc_context_size=2
# libzstd reserves the window that a frame names, and copes with a refusal. Our own code still fails
# on one: `new` aborts, and a MemoryError is no CheckpointError.
ASAN_OPTIONS=$ASAN_OPTIONS:max_allocation_size_mb=480:allocator_may_return_null=1
mkdir -p "$folder/corpus"
"$folder/tests/fuzz/catalog_fuzzer" "$folder/corpus" -artifact_prefix="$folder/core-" \
  -timeout=2 -rss_limit_mb=500 -max_len=16384 "$@" 2>"$folder/core.log" &
core=$!
trap 'kill $core 2>/dev/null || true' EXIT

# ASan looks for C++'s exception functions as it starts, which is before Python would load them.
runtime="$(python -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so libstdc++.so.6"
LD_PRELOAD=$runtime PYTHONPATH=$folder/python PYTHONMALLOC=malloc \
  python tests/python/fuzzing.py "$folder/corpus" -artifact_prefix="$folder/" "$@"
wait $core || { tail -n 60 "$folder/core.log"; exit 1; }
tail -n 2 "$folder/core.log"
