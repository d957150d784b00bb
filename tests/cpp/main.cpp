#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>
#include <tensorsmith/device.h>

#include "staged_device.h"

int main(int argc, char** argv) {
  if (tensorsmith::device_count(tensorsmith::DeviceType::CUDA) == 0) install_staged_device();
  return doctest::Context(argc, argv).run();
}
