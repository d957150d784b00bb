# Adds metal/ to the library, against Apple's frameworks or the simulator.
if(NOT TENSORSMITH_METAL OR (TENSORSMITH_METAL STREQUAL "AUTO" AND NOT APPLE))
  return()
endif()
string(COMPARE EQUAL ${TENSORSMITH_METAL} "SIM" metal_is_simulated)
if(NOT metal_is_simulated AND NOT APPLE)
  message(FATAL_ERROR "Metal needs macOS. Elsewhere, set TENSORSMITH_METAL to OFF or SIM.")
endif()

if(metal_is_simulated AND NOT CMAKE_OBJCXX_COMPILER)
  find_program(CMAKE_OBJCXX_COMPILER NAMES clang++-19 clang++ REQUIRED)
endif()
enable_language(OBJCXX)

set(flat_shaders ${PROJECT_BINARY_DIR}/shaders)
file(GLOB shader_inputs CONFIGURE_DEPENDS metal/shaders/*.metal src/kernels/*.h)
add_custom_command(
  OUTPUT ${flat_shaders}/shader_sources.cpp
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=${flat_shaders}
          -P ${CMAKE_CURRENT_LIST_DIR}/EmbedShaders.cmake
  DEPENDS ${shader_inputs} ${CMAKE_CURRENT_LIST_DIR}/EmbedShaders.cmake
  COMMENT "Embedding the shaders")
add_custom_target(embedded_shaders DEPENDS ${flat_shaders}/shader_sources.cpp)
add_dependencies(tensorsmith embedded_shaders)

file(GLOB metal_sources CONFIGURE_DEPENDS metal/*.mm)
target_sources(tensorsmith PRIVATE ${metal_sources} ${flat_shaders}/shader_sources.cpp)
set_source_files_properties(${metal_sources} PROPERTIES
  COMPILE_OPTIONS "-fobjc-arc;-Werror=unguarded-availability"
  COMPILE_DEFINITIONS TENSORSMITH_METAL_IS_SIMULATED=$<IF:${metal_is_simulated},true,false>)
set_property(SOURCE src/core/runtime.cpp APPEND PROPERTY COMPILE_DEFINITIONS TENSORSMITH_WITH_METAL)

if(metal_is_simulated)
  add_subdirectory(tests/metal_sim)
  target_link_libraries(tensorsmith PRIVATE metal_sim)
else()
  foreach(framework Foundation Metal MetalPerformanceShaders MetalPerformanceShadersGraph)
    target_link_libraries(tensorsmith PRIVATE "-framework ${framework}")
  endforeach()
endif()
