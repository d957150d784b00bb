#!/bin/sh
# Installs the system packages that a "build" or a "test" needs, or says what to install.
set -eu

if [ "$(uname)" = Darwin ]; then
  [ "$1" = test ] || exit 0
  if ! command -v brew >/dev/null; then
    echo "The tests need doctest. Install Homebrew from https://brew.sh, or doctest itself." >&2
    exit 1
  fi
  brew list doctest >/dev/null 2>&1 || brew install doctest
  exit
fi

wanted="g++ zlib1g-dev"
if [ "$1" = test ]; then
  wanted="$wanted doctest-dev clang-19 libclang-rt-19-dev libblocksruntime-dev qemu-user"
  wanted="$wanted clang-15 libc++-16-dev"
  [ "$(uname -m)" = aarch64 ] || wanted="$wanted g++-aarch64-linux-gnu"
fi

if ! command -v dpkg-query >/dev/null; then
  echo "This is not Debian or Ubuntu. If the build fails, install your system's: $wanted" >&2
  exit
fi
missing=""
for package in $wanted; do
  dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

as_root=""
[ "$(id -u)" = 0 ] || as_root="sudo -n"
# shellcheck disable=SC2086
if ! { $as_root apt-get update -qq && $as_root apt-get install -qq -y $missing >/dev/null; }; then
  echo "Could not install what is missing. Please run: sudo apt-get install$missing" >&2
  exit 1
fi
