# A script. Pastes each shader's headers into it, since newLibraryWithSource has no search path,
# and writes OUTPUT/<family>.metal and OUTPUT/shader_sources.cpp.
cmake_minimum_required(VERSION 3.24)

function(flatten path result)
  file(READ ${path} source)
  string(REPLACE "#pragma once\n" "" source "${source}")
  while(source MATCHES "#include \"([^\"]+)\"\n")
    set(directive "${CMAKE_MATCH_0}")
    set(header ${CMAKE_MATCH_1})
    set(pasted "")
    if(NOT header IN_LIST seen)
      list(APPEND seen ${header})
      flatten(${ROOT}/src/${header} pasted)
    endif()
    string(REPLACE "${directive}" "${pasted}" source "${source}")
  endwhile()
  set(seen ${seen} PARENT_SCOPE)
  set(${result} "${source}" PARENT_SCOPE)
endfunction()

file(GLOB shaders ${ROOT}/metal/shaders/*.metal)
set(cases "")
foreach(shader IN LISTS shaders)
  cmake_path(GET shader STEM family)
  set(seen "")
  flatten(${shader} flat)
  file(WRITE ${OUTPUT}/${family}.metal "${flat}")
  string(APPEND cases "  if (family == \"${family}\") return R\"msl(${flat})msl\";\n")
endforeach()
file(WRITE ${OUTPUT}/shader_sources.cpp
  "#include <string_view>\nnamespace tensorsmith::detail::metal {\n"
  "const char* shader_source(std::string_view family) {\n${cases}  return \"\";\n}\n}\n")
