# The Metal shaders as CUDA kernels, for tests and benchmarks. docs/verification.md describes it.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

file(GLOB families CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/metal/shaders/*.metal)
list(TRANSFORM families REPLACE ".*/(.*)\\.metal" "${CMAKE_CURRENT_BINARY_DIR}/\\1_shader.cu"
  OUTPUT_VARIABLE wrapped_shaders)
add_custom_command(
  OUTPUT ${wrapped_shaders}
  COMMAND Python::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/wrap_shaders.py ${CMAKE_CXX_COMPILER}
          ${flat_shaders} ${CMAKE_CURRENT_BINARY_DIR}
  DEPENDS wrap_shaders.py ../metal_sim/shader_text.py ${shader_inputs} embedded_shaders
  COMMENT "Wrapping the shaders as CUDA")

add_library(metal_on_cuda MODULE launcher.cpp ${wrapped_shaders})
set_target_properties(metal_on_cuda PROPERTIES
  CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY None LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_include_directories(metal_on_cuda
  PRIVATE . msl ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/metal)
# Each shader has all of its headers' functions, and calls only some.
target_compile_options(metal_on_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--diag-suppress=177>")
target_link_libraries(metal_on_cuda PRIVATE tensorsmith CUDA::cudart_static)
target_link_options(metal_on_cuda PRIVATE LINKER:--exclude-libs,libcudart_static.a)
