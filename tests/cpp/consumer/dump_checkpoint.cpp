// Loads a checkpoint onto a device. For each tensor it prints a line with its name, a line with its
// dtype, size in bytes and shape, and then those bytes.
#include <tensorsmith/checkpoint.h>

#include <exception>
#include <iostream>

namespace ts = tensorsmith;

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: dump_checkpoint FILE DEVICE\n";
    return 2;
  }
  try {
    const ts::Checkpoint file(argv[1]);
    const ts::NamedTensors tensors = file.load_all(argv[2]);
    for (const std::string& name : file.names()) {
      const ts::Tensor& tensor = tensors.at(name);
      if (tensor.device() != ts::Device(argv[2])) return 1;
      std::cout << name << '\n' << tensor.dtype() << ' ' << tensor.nbytes();
      for (const std::int64_t size : tensor.shape()) std::cout << ' ' << size;
      std::string bytes(tensor.nbytes(), '\0');
      tensor.copy_to_host(bytes.data());
      std::cout << '\n' << bytes;
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
