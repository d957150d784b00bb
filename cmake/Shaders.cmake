# The target embedded_shaders, which pastes each shader's headers into it.
include_guard()
set(flat_shaders ${PROJECT_BINARY_DIR}/shaders)
file(GLOB shader_inputs CONFIGURE_DEPENDS metal/shaders/* src/kernels/*.h)
add_custom_command(
  OUTPUT ${flat_shaders}/shader_sources.cpp
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=${flat_shaders}
          -P ${CMAKE_CURRENT_LIST_DIR}/EmbedShaders.cmake
  DEPENDS ${shader_inputs} ${CMAKE_CURRENT_LIST_DIR}/EmbedShaders.cmake
  COMMENT "Embedding the shaders")
add_custom_target(embedded_shaders DEPENDS ${flat_shaders}/shader_sources.cpp)
