"""scikit-build-core, and one more requirement when a wheel is to hold the Metal simulator."""

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403


def _for_simulator(config_settings):
    metal = (config_settings or {}).get("cmake.define.TENSORSMITH_METAL")
    return ["pypi-simple"] if metal == "SIM" else []


def get_requires_for_build_wheel(config_settings=None):
    return build.get_requires_for_build_wheel(config_settings) + _for_simulator(config_settings)


def get_requires_for_build_editable(config_settings=None):
    return build.get_requires_for_build_editable(config_settings) + _for_simulator(config_settings)
